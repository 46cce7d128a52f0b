"""The Plan: a spec with every default resolved and every parameter named. Back ends read this, never a Spec."""

from blockspec.ops import Parameter
from blockspec.plan.resolve import make_plan
from blockspec.plan.structure import Plan
from blockspec.plan.target import Target

__all__ = ["Parameter", "Plan", "Target", "make_plan"]
