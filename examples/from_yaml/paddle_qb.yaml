# Every setting may be left out.
format: 1
observe: false        # true: change nothing, and only measure
balance: false        # true: balance even a trained model at full pace, at some cost in loss
place: false          # true: move experts between the EP ranks as the job runs; no route changes
spare: 0              # with place, each rank's slots in each layer for copies of busy experts
place_every:          # with place, the steps between refits; by default it chooses
shadow: false         # while observing, also tell what balancing would give
method: margin        # or k3, PaddleFleet's own rule
num_bins:             # for k3; by default the router's own number, or 1000
max_rerouted:         # the share of choices that one update may change, such as 0.01
freeze_at_step:       # leave the biases alone after this step
expert_parallel:      # in a job without EP, measure the busiest rank as if on this many ranks
log_dir: "{output_dir}/paddle_qb"  # a run log for `paddle-qb report` and `place`
log_every: 5
report_layers: false  # true: the Trainer logs each layer's values too
stragglers: false     # true: also look for slow ranks
