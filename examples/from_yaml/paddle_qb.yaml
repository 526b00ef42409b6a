# Every setting may be left out.
format: 1
method: margin        # or k3, PaddleFleet's own rule
num_bins:             # for k3; by default the router's own number, or 1000
freeze_at_step:       # leave the biases alone after this step
log_dir:              # a run log for `paddle-qb report`
log_every: 10
