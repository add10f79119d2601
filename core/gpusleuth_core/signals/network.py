"""Network"""

from gpusleuth_core.signals import Bad, Form, Signal

NET_RX = Signal(
    "net.rx_softirq",
    Form.SERIES,
    "CPUs",
    "CPUs of the node that were processing received packets (the NET_RX softirq)",
)
NET_RX_ON_RANK = Signal(
    "net.rx_softirq_on_rank",
    Form.SERIES,
    "threads",
    "Threads of the rank whose CPU was processing received packets, its own or anyone's",
)
RETRANSMITS = Signal(
    "tcp.retransmits",
    Form.AMOUNT,
    "segments",
    "TCP segments sent again on the sockets of the rank and its helpers",
)
NODE_RETRANSMITS = Signal(
    "tcp.node_retransmits", Form.AMOUNT, "segments", "TCP segments sent again on the whole node"
)

# The node's NICs are among a batch's shared measurements. A pod's own interfaces are among those
# of each of its ranks, and so is the queue on the node's end of its veth, as "eth0" + INBOUND.
INBOUND = " (inbound)"

SENT = Signal("nic.sent", Form.AMOUNT, "B", "Bytes sent", Bad.NEITHER, "interface")
RECEIVED = Signal("nic.received", Form.AMOUNT, "B", "Bytes received", Bad.NEITHER, "interface")
DROPS = Signal(
    "nic.drops",
    Form.AMOUNT,
    "packets",
    "Packets that the NIC or its driver dropped or missed, in either direction",
    subject="interface",
)
ERRORS = Signal(
    "nic.errors",
    Form.AMOUNT,
    "packets",
    "Damaged packets received, and packets that could not be sent",
    subject="interface",
)
FILTER_DROPS = Signal(
    "nic.filter_drops",
    Form.AMOUNT,
    "packets",
    "Packets that netfilter or a tc filter dropped, sent if there were any",
    subject="interface",
)
QUEUE_DROPS = Signal(
    "nic.queue_drops",
    Form.AMOUNT,
    "packets",
    "Packets that the send queue (qdisc) dropped; left out where there is no queue",
    subject="interface",
)
QUEUE_LENGTH = Signal(
    "nic.queue_length", Form.LEVEL, "B", "Bytes waiting in the send queue", subject="interface"
)
QUEUE_PEAK = Signal(
    "nic.queue_peak",
    Form.SERIES,
    "B",
    "Most bytes left waiting in the send queue when the kernel went to take a packet from it",
    subject="interface",
)
LINK_UP = Signal(
    "nic.link_up", Form.LEVEL, "", "1 while the link is up, else 0", Bad.LOW, "interface"
)
LINK_SPEED = Signal(
    "nic.link_speed", Form.LEVEL, "B/s", "The speed of a node's NIC", Bad.LOW, "interface"
)
LINK_CHANGE = Signal(
    "nic.link_change",
    Form.EVENT,
    "",
    "The link's `state` became `down` or `up`",
    subject="interface",
)
