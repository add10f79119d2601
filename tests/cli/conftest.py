from support.cluster_fixtures import *  # noqa: F403
from support.incidents import cli  # noqa: F401
