"""Small steps that many tests of balancing take."""

import paddle

import paddle_qb as qb


def step(model, scaler=None):
    return qb.QuantileBalancingCallback().step(model, scaler)


def train_on(balancer, batches):
    """One update for each NumPy batch; returns the stats of each."""
    history = []
    for scores in batches:
        balancer(paddle.to_tensor(scores))
        history.append(step(balancer))
    return history


def max_vios(balancer, batches):
    return [stats.max_vio[0] for stats in train_on(balancer, batches)]


def state_bytes(layer):
    return {key: value.numpy().tobytes() for key, value in layer.state_dict().items()}


def bias_bytes(balancer):
    return balancer.bias.numpy().tobytes()


def counted(balancer):
    """How many tokens every expert's histogram holds now."""
    (tokens,) = set(balancer.counts.histogram.numpy().sum(1).tolist())
    assert balancer.counts.load.numpy().sum() == tokens * balancer.routing.top_k
    return tokens


def estimator_state(layer):
    return {name: tensor.tolist() for name, tensor in layer.estimator.state.items()}
