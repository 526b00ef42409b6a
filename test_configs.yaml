# What `python tools/run_tests.py` runs. A file belongs to the first entry with a glob that matches
# it (`*` also crosses folders).
#   num_gpus  ranks: on NCCL where there are that many GPUs, else on gloo
#   timeout   seconds
#   launch    entries that name the same launch share its processes, and add up their timeouts;
#             any other entry is a launch of its own
#   layout    fleet's hybrid_configs
#   trainer   PaddleFormers' TrainingArguments, which start fleet themselves; with neither this
#             nor a layout, fleet.init is not called
# Three launches run at a time, in this order, and at most one of them has more than two ranks.
# Keep the short ones last, so that no core waits long for the others.
tests:
  # PaddleFormers changes Paddle as it is imported, so these get a process of their own.
  - name: integrations
    test_case: [tests/single_card/integrations/*]
    products: [{num_gpus: 1}]
    timeout: 1200

  - name: kernels
    test_case: [tests/single_card/kernels/*, tests/single_card/cuda/*]
    products: [{num_gpus: 1}]
    timeout: 1200

  - name: report
    test_case: [tests/single_card/report/*, tests/single_card/placement/*]
    products: [{num_gpus: 1}]
    timeout: 1200

  - name: stragglers
    test_case: [tests/single_card/stragglers/*]
    products: [{num_gpus: 1}]
    timeout: 1200

  - name: commands
    test_case:
      - tests/single_card/checkpoints/*
      - tests/single_card/demo/*
      - tests/single_card/doctor/*
      - tests/single_card/launcher/*
      - tests/single_card/observing/*
    products: [{num_gpus: 1}]
    timeout: 1200

  - name: single_card
    test_case: [tests/single_card/*]
    products: [{num_gpus: 1}]
    timeout: 1200

  - name: two_ranks
    test_case: [tests/multi_card/two_ranks/*]
    products: [{num_gpus: 2}]
    timeout: 300
    launch: two

  - name: pipeline
    test_case: [tests/multi_card/pipeline/*]
    products: [{num_gpus: 2}]
    timeout: 300
    launch: two
    layout: {pp_degree: 2}

  # Its tests start layouts themselves, through PaddleFormers' TrainingArguments.
  - name: trainers
    test_case: [tests/multi_card/trainers/*]
    products: [{num_gpus: 2}]
    timeout: 300
    launch: two

  - name: four_ranks
    test_case: [tests/multi_card/four_ranks/*]
    products: [{num_gpus: 4}]
    timeout: 600
    launch: four

  - name: expert_parallel
    test_case: [tests/multi_card/expert_parallel/*]
    products: [{num_gpus: 8}]
    timeout: 300
    launch: eight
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
    timeout: 300
    launch: eight
    layout: {dp_degree: 2, sharding_degree: 2, mp_degree: 2}

  - name: pipeline_sep
    test_case: [tests/multi_card/pipeline_sep/*]
    products: [{num_gpus: 8}]
    timeout: 300
    launch: eight
    layout: {dp_degree: 2, pp_degree: 2, sep_degree: 2}

  # PaddleFormers' own expert-parallel layers in its Trainer: see tests/support/real_ep.py. They
  # follow the entries above, since importing PaddleFormers changes Paddle.
  - name: ep_moe_sharding
    test_case:
      - tests/multi_card/real_ep/test_moe_sharding.py
      - tests/multi_card/real_ep/test_placed_report.py
      - tests/multi_card/real_ep/test_placing.py
      - tests/multi_card/real_ep/test_copies.py
    products: [{num_gpus: 4}]
    timeout: 600
    launch: four
    trainer: {expert_model_parallel_size: 2}  # and so moe_sharding is 2

  - name: ep_pipeline
    test_case: [tests/multi_card/real_ep/test_pipeline.py]
    products: [{num_gpus: 4}]
    timeout: 200
    launch: four
    trainer: {expert_model_parallel_size: 2, pipeline_model_parallel_size: 2}

  - name: ep_tensor_parallel
    test_case: [tests/multi_card/real_ep/test_tensor_parallel.py]
    products: [{num_gpus: 4}]
    timeout: 200
    launch: four
    trainer: {expert_model_parallel_size: 4, tensor_model_parallel_size: 2, sequence_parallel: true}

  - name: ep_context_parallel
    test_case: [tests/multi_card/real_ep/test_context_parallel.py]
    products: [{num_gpus: 4}]
    timeout: 200
    launch: four
    trainer: {expert_model_parallel_size: 4, context_parallel_size: 2}

  - name: ep_eight_ranks
    test_case: [tests/multi_card/real_ep/test_eight_ranks.py]
    products: [{num_gpus: 8}]
    timeout: 200
    launch: eight
    trainer: {expert_model_parallel_size: 8}

  - name: ep_all_axes
    test_case: [tests/multi_card/real_ep/test_all_axes.py]
    products: [{num_gpus: 8}]
    timeout: 200
    launch: eight
    trainer:  # and so sharding and moe_sharding are 2
      expert_model_parallel_size: 2
      pipeline_model_parallel_size: 2
      tensor_model_parallel_size: 2
      sequence_parallel: true

  # Its tests start layouts themselves. Every gloo group polls until the end, so these come last.
  - name: doctor
    test_case: [tests/multi_card/doctor/*, tests/multi_card/real_ep/test_other_degrees.py]
    products: [{num_gpus: 4}]
    timeout: 200
    launch: four
