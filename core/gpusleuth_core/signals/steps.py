"""PyTorch steps"""

from gpusleuth_core.signals import Bad, Form, Signal

DURATION = Signal("step.duration", Form.STEP, "s", "Time that a step took")
DATA = Signal("step.data", Form.STEP, "s", "Time spent fetching batches from a DataLoader")
FORWARD = Signal("step.forward", Form.STEP, "s", "Time in the forward pass and the loss")
BACKWARD = Signal("step.backward", Form.STEP, "s", "Time in the backward pass, less waits")
COMMUNICATION_WAIT = Signal(
    "step.communication_wait", Form.STEP, "s", "Time blocked on a collective, a send or a receive"
)
OPTIMIZER = Signal("step.optimizer", Form.STEP, "s", "Time in the optimizer's step and zero_grad")
HANDLING = Signal(
    "step.handling",
    Form.STEP,
    "s",
    "A server's time outside its model, less its waits for requests",
)
WORK = Signal(
    "step.work",
    Form.STEP,
    "multiply-adds",
    "Size of the matrix products and convolutions, in the steps that were sampled",
    Bad.NEITHER,
)
OPERATOR_CALLS = Signal(
    "torch.operator_calls", Form.AMOUNT, "calls", "Calls of an operator", Bad.NEITHER, "operator"
)
OPERATOR_LATENCY = Signal(
    "torch.operator_latency",
    Form.LEVEL,
    "s",
    "Mean time on the host of the calls that were sampled",
    subject="operator",
)
