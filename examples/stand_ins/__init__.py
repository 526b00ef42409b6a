"""What carries tokens between ranks where NCCL or DeepEP is missing, as on CPUs.

Each stand-in lies below all of the framework's own code, and moves real bytes between real
processes. Nothing here concerns balancing, and a job on GPUs with DeepEP needs none of it.
"""
