# What `python tools/run_tests.py` runs. Each entry is one launch; a file belongs to the first
# entry with a glob that matches it (`*` also crosses folders).
#   num_gpus  ranks: on NCCL where there are that many GPUs, else on gloo
#   timeout   seconds for the whole launch
#   layout    fleet's hybrid_configs; without it, fleet.init is not called
tests:
  # PaddleFormers changes Paddle as it is imported, so these get a process of their own.
  - name: integrations
    test_case: [tests/single_card/integrations/*]
    products: [{num_gpus: 1}]
    timeout: 900

  - name: kernels
    test_case: [tests/single_card/kernels/*, tests/single_card/cuda/*]
    products: [{num_gpus: 1}]
    timeout: 900

  - name: stragglers
    test_case: [tests/single_card/stragglers/*]
    products: [{num_gpus: 1}]
    timeout: 900

  - name: single_card
    test_case: [tests/single_card/*]
    products: [{num_gpus: 1}]
    timeout: 1200

  - name: two_ranks
    test_case: [tests/multi_card/two_ranks/*]
    products: [{num_gpus: 2}]
    timeout: 600

  - name: four_ranks
    test_case: [tests/multi_card/four_ranks/*]
    products: [{num_gpus: 4}]
    timeout: 600

  - name: pipeline
    test_case: [tests/multi_card/pipeline/*]
    products: [{num_gpus: 2}]
    timeout: 600
    layout: {pp_degree: 2}

  - name: expert_parallel
    test_case: [tests/multi_card/expert_parallel/*]
    products: [{num_gpus: 8}]
    timeout: 600
    layout:
      # Under the default order fleet ignores ep_degree, and hangs on cp_degree.
      order: [sharding, moe_sharding, pp, sep, cp, dp, ep, mp]
      mp_degree: 2
      sharding_degree: 4
      cp_degree: 2
      ep_degree: 8
      moe_sharding_degree: 1

  - name: hybrid
    test_case: [tests/multi_card/hybrid/*]
    products: [{num_gpus: 8}]
    timeout: 600
    layout: {dp_degree: 2, sharding_degree: 2, mp_degree: 2}

  - name: pipeline_sep
    test_case: [tests/multi_card/pipeline_sep/*]
    products: [{num_gpus: 8}]
    timeout: 600
    layout: {dp_degree: 2, pp_degree: 2, sep_degree: 2}
