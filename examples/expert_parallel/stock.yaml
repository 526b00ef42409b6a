# The job keeps its own routes and its own bias rule, and is only measured.
observe: true
log_dir: "{output_dir}/paddle_qb"
log_every: 1
