"""Post-training weight quantisation. `formats` needs only numpy; the other modules import torch."""
