"""Small valid random specs that together cover every setting of the language."""

import random

from blockspec.layers.ffn import ACTIVATIONS
from blockspec.layers.residual import PLACEMENTS
from blockspec.spec.expand import expand_spec
from blockspec.spec.merge import remove_paths
from blockspec.spec.structure import Fragment

MAX_POSITIONS = 48
SCALINGS = ("linear", "llama3", "yarn", "longrope")


def create_random_spec(seed: int) -> dict:
    """Draw settings independently from `seed`, then remove the unused keys."""
    written = Fragment.model_validate(_SpecGenerator(seed).draw_model()).dump_written_keys()
    while unused_paths := {problem.path for problem in expand_spec(written)[1] if problem.kind == "unused"}:
        written = remove_paths(written, unused_paths)
    return Fragment.model_validate(written).dump_written_keys(short=True)


class _SpecGenerator:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.heads = self.choose_one(1, 2, 2, 3, 4, 4)
        self.head_dim = self.choose_one(16, 16, 8, 8, 12)
        self.d_model = self.heads * self.head_dim
        self.rotary_width = self.choose_one(self.head_dim, self.head_dim, self.head_dim // 2)
        self.is_latent = self.draw_bool(0.12)
        if self.is_latent:
            self.rotary_width = self.head_dim // 2

    def choose_one(self, *options):
        return self.random.choice(options)

    def draw_bool(self, probability):
        return self.random.random() < probability

    def draw_keys(self, probability, **options):
        """Include each key with `probability`. A tuple value is a set of choices, and a callable draws the value."""
        chosen = {name: value for name, value in options.items() if self.draw_bool(probability)}
        return {
            name: self.choose_one(*value) if isinstance(value, tuple) else value() if callable(value) else value
            for name, value in chosen.items()
        }

    def draw_model(self):
        # Shapes cycle with the seed, so that any 8 consecutive seeds cover them all.
        shape = ("decoder", "encoder", "decoder", "both", "decoder", "bare", "decoder", "encoder")[self.seed % 8]
        self.causal = self.draw_bool(0.5) if shape == "bare" else shape != "encoder"
        self.has_cross_attention = shape == "both"
        spec = {"name": f"random-{self.seed}", "d_model": self.d_model, "max_positions": MAX_POSITIONS}
        spec |= {} if shape == "bare" else {"vocab_size": self.choose_one(37, 64)}
        spec |= {"causal": self.causal, "head": self.draw_head(shape), "attention": self.draw_attention()}
        spec |= {"position": self.draw_position(absolute=True), "embedding": self.draw_embedding(), **self.draw_depth()}
        spec |= self.draw_keys(0.75, norm=self.draw_norm, block=self.draw_block, ffn=self.draw_ffn)
        spec |= self.draw_keys(
            0.2, dropout=0.1, final_norm=(True, False), description="Drawn at random", init=self.draw_init
        )
        if self.has_cross_attention:
            spec |= self.draw_keys(
                0.7, cross_attention=lambda: self.draw_common_attention(0.4) | self.draw_head_sizes()
            )
            spec["encoder"] = self.draw_encoder(spec)
        return spec

    def draw_init(self):
        return {"type": self.choose_one("normal", "xavier", "depth_scaled")} | self.draw_keys(0.5, std=0.05)

    def draw_depth(self):
        if self.draw_bool(0.15):
            return {"n_layers": 3, "shared_layers": self.choose_one(1, 2, {"sets": 2, "pattern": "cycle"})}
        if self.draw_bool(0.6):
            return {"n_layers": self.choose_one(1, 2)}
        count = self.choose_one(2, 3)
        return {"n_layers": count, "overrides": [self.draw_override(count) for _ in range(self.choose_one(1, 1, 2))]}

    def draw_override(self, count):
        layers = self.choose_one([0], [-1], [0, count - 1], {"every": 2}, {"start": 1}, {"stop": 1})
        changes = self.draw_keys(
            0.3, block=self.draw_block, norm=self.draw_norm, ffn=self.draw_ffn, position=self.draw_position
        )
        changes |= self.draw_keys(
            0.3 * self.has_cross_attention, cross_attention=lambda: self.draw_common_attention(0.3)
        )
        return {
            "layers": layers,
            "attention": self.draw_attention_span(0.6) | self.draw_common_attention(0.08),
        } | changes

    def draw_encoder(self, decoder):
        self.causal = self.has_cross_attention = False
        settings = {"shared_layers": None} | self.draw_depth() | {"attention": self.draw_attention_span(0.3)}
        settings |= self.draw_keys(0.3, vocab_size=41, max_positions=40, own_tokens=True, final_norm=(True, False))
        settings |= self.draw_keys(
            0.3, block=self.draw_block, norm=self.draw_norm, ffn=self.draw_ffn, embedding=self.draw_embedding
        )
        settings |= self.draw_keys(0.3, position=lambda: self.draw_position(absolute=True))
        if self.draw_bool(0.3) and decoder["attention"].get("qkv_projection", True):
            settings["d_model"], settings["attention"]["head_dim"] = 20, self.head_dim
        return settings

    def draw_embedding(self):
        embedding = self.draw_keys(0.25, scale=("sqrt_d_model", 1.5), norm=True, token_types=2)
        if self.draw_bool(0.2):
            embedding |= {"width": 10} | self.draw_keys(0.6, project=("first", "last"), projection_bias=False)
        return embedding

    def draw_position(self, absolute=False):
        kind = self.choose_one("rope", "rope", "rope", "rope", "alibi", "relative", "none")
        if absolute and self.draw_bool(0.35 if self.causal else 0.5):
            kind = self.choose_one("learned", "learned", "sinusoidal")
        position = {"type": kind} | self.draw_keys(0.5, theta=(50, 500.0), layout=("split", "interleaved"), scale=0.5)
        position |= {
            "buckets": 8,
            "max_distance": self.choose_one(6, 12),
            "fraction": self.rotary_width / self.head_dim,
        }
        position |= {"offset": 2} | self.draw_keys(0.6, skip_token=1) if self.draw_bool(0.6) else {}
        return position | self.draw_keys(0.6, scaling=self.draw_scaling)

    def draw_scaling(self):
        def draw_factors(maximum):
            return [round(self.random.uniform(1, maximum), 2) for _ in range(self.rotary_width // 2)]

        scaling = {
            "type": self.choose_one("yarn", *SCALINGS),
            "factor": self.choose_one(2, 4.0),
            "original_positions": 12,
        }
        if scaling["type"] == "linear" and self.seed % 2:
            scaling |= {"type": "dynamic", "original_positions": MAX_POSITIONS}
        scaling |= {"short_factors": draw_factors(1.5), "long_factors": draw_factors(4), "beta_slow": 0.1}
        return scaling | self.draw_keys(
            0.6, low_frequency_factor=0.25, high_frequency_factor=2, beta_fast=1.5, truncate=False, magnitude=1.1
        )

    def draw_norm(self):
        gain = ("plain", "one_plus", "none")
        return {"type": self.choose_one("layer", "rms")} | self.draw_keys(
            0.35, eps=(1e-6, 1e-3), bias=(True, False), gain=gain
        )

    def draw_branch_scale(self):
        learned = {"learned": True, "init": self.choose_one(0.5, 1)} | self.draw_keys(0.5, per_channel=True)
        return self.choose_one(0.5, "inv_sqrt_d_model", learned, learned)

    def draw_wiring(self, probability):
        return self.draw_keys(
            probability, branch_scale=self.draw_branch_scale, skip_scale=(0.75, 1.25), skip_normed=True
        )

    def draw_block(self):
        placement = self.choose_one("pre", *PLACEMENTS)
        return {"norm_placement": placement} | self.draw_wiring(0.15) | self.draw_keys(0.55, order=self.draw_order)

    def draw_order(self):
        kinds = self.choose_one("af", "af", "fa", "faf", "aaf", "a", "f", "P", "P", "P", "Pf")
        steps = [self.draw_parallel_group() if kind == "P" else self.draw_step(kind) for kind in kinds]
        if self.has_cross_attention:
            steps.insert(self.choose_one(0, 1, 1), self.draw_step("c"))
        return steps

    def draw_parallel_group(self):
        branches = [self.draw_branch(kind) for kind in self.choose_one("af", "af", "faf", "aa")]
        return {"parallel": branches, "input_norm": self.choose_one("shared", "separate")} | self.draw_step_wiring()

    def draw_step(self, kind):
        return self.draw_branch(kind) | self.draw_step_wiring()

    def draw_step_wiring(self):
        return self.draw_keys(0.2, norm_placement=PLACEMENTS, norm=self.draw_norm) | self.draw_wiring(0.1)

    def draw_branch(self, kind):
        name, settings = {
            "a": ("attention", self.draw_attention_span(0.2) | self.draw_common_attention(0.04)),
            "c": ("cross_attention", self.draw_common_attention(0.1)),
            "f": ("ffn", self.draw_keys(0.3, width=(24, "2x"), activation=ACTIVATIONS)),
        }[kind]
        return {name: settings} | self.draw_keys(0.1, branch_scale=self.draw_branch_scale, norm=self.draw_norm)

    def draw_attention_span(self, probability):
        limits = self.draw_keys(probability, window=(1, 3, 5, 9), radius=(0, 2, 4))
        return limits | self.draw_keys(probability / 3, chunk=(4, 7))

    def draw_head_sizes(self):
        divisors = tuple(count for count in (1, 2, self.heads) if self.heads % count == 0)
        return {"heads": self.heads, "head_dim": self.head_dim} | self.draw_keys(0.6, kv_heads=divisors)

    def draw_common_attention(self, probability):
        """Draw the settings common to self-attention and cross-attention."""
        bias = (False, False, {"qkv": True, "out": False}, {"qkv": False})
        settings = self.draw_keys(2 * probability, bias=bias, qk_norm=self.draw_qk_norm)
        return settings | self.draw_keys(
            probability, fused_qkv=False, score_scale=(0.2, "inv_sqrt_d_model"), head_gain=True, qkv_clip=1.5,
            softcap=2.0, sinks=True,
        )  # fmt: skip

    def draw_qk_norm(self):
        scopes = ("head", "each_head", "projection")
        return self.choose_one(
            True,
            "rms",
            *[self.draw_norm() | {"scope": scope} | self.draw_keys(0.4, after_rope=True) for scope in scopes],
        )

    def draw_attention(self):
        attention = {"heads": self.heads} | self.draw_common_attention(0.12) | self.draw_attention_span(0.3)
        attention |= self.draw_keys(0.1, query_temperature={"step": 4, "strength": 0.3})
        if self.is_latent:
            optional = self.draw_keys(0.5, q_rank=12, value_dim=(8, 10), eps=1e-6)
            return attention | {"latent": {"kv_rank": 10, "rope_dim": self.rotary_width} | optional}
        if self.draw_bool(0.08) and not self.has_cross_attention:
            return attention | {"qkv_projection": False}
        if self.draw_bool(0.2):  # heads * head_dim differs from d_model
            self.head_dim, self.rotary_width = 2 * self.head_dim, 2 * self.rotary_width
        return attention | self.draw_head_sizes()

    def draw_ffn(self):
        ffn = {"width": self.choose_one(20, 32, "2x", "8/3x"), "activation": self.choose_one("silu", *ACTIVATIONS)}
        ffn |= self.draw_keys(0.5, gated=True, bias=False) | self.draw_keys(0.12, hidden_norm=True)
        if self.draw_bool(0.12):
            ffn |= {"gated": True, "activation": "silu"} | self.draw_keys(
                0.7, gate_limit=1.0, gate_slope=1.7, up_offset=1
            )
        return ffn | self.draw_keys(0.3, experts=self.draw_experts)

    def draw_experts(self):
        experts = {"count": 4, "active": self.choose_one(1, 2, 2), "router": self.choose_one("softmax", "sigmoid")}
        experts |= self.draw_keys(0.35, router_bias=True, renormalize=False, scale=1.5, selection_bias=True)
        experts |= self.draw_keys(0.3, weight_input=True, balance_loss=(0, 0.1))
        experts |= {"groups": 2, "active_groups": 1} if self.draw_bool(0.3) else {}
        return experts | self.draw_keys(0.5, shared_width=(12, "1x"), shared_gate=True)

    def draw_head(self, shape):
        hidden_state_heads = ("classifier", "token_classifier", "pooled", "none")
        kinds = {
            "bare": ("none", "none", *hidden_state_heads),
            "encoder": ("masked_lm", "masked_lm", *hidden_state_heads),
        }
        kind = self.choose_one(*kinds.get(shape, (*["lm"] * 16, *hidden_state_heads)))
        head = {"type": kind, "labels": self.choose_one(3, ["no", "yes"])}
        head |= self.draw_keys(0.4, tied=True, bias=True, pool=("mean", "first", "last"), normalize=True)
        head |= self.draw_keys(0.2, logit_scale=(0.5, "inv_sqrt_d_model"), softcap=3.0, dense=True)
        head |= self.draw_keys(0.4, dense_bias=False, activation=("gelu", "tanh", "none"), norm=(True, False))
        return head | _SpecGenerator(self.seed + 1_000_000).draw_head_options(kind)

    def draw_head_options(self, kind):
        residual = {"width": self.choose_one(24, None), "activation": "tanh", "residual": True}
        transforms = self.random.sample(
            [{"type": "dense", "width": 20, "bias": False}, residual, "layer_norm", "normalize"], 3
        )
        pools = ("max", "mean_sqrt_length", "weighted_mean", ["last", "max", "mean"], "last", "last")
        scores = ("position_softmax", "none") if kind == "token_classifier" else ("sigmoid", "softmax")
        options = self.draw_keys(0.5, pool=pools, skip_prompt=True, transforms=transforms, scores=scores)
        return options | self.choose_one({}, {"pool_token": 5}, {"pool_skip_token": 5})
