# The job keeps its own routes, and its experts move between the ranks.
observe: true
place: true
log_dir: "{output_dir}/paddle_qb"
log_every: 1
