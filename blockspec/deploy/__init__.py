"""The export pipeline: emit graphs, check parity and commit the output directory."""
