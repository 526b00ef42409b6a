"""Reading checkpoints and their MoE blocks. Needs no Paddle."""
