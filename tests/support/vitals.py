"""Asks a service's HTTP port, as a kubelet and Prometheus do."""

from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


def get(port, path):
    """The status and the body. With nobody listening, the status is 0."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return 0, ""
    finally:
        connection.close()


def metrics(port):
    """Each name's values, summed over its labels."""
    totals = {}
    for family in text_string_to_metric_families(get(port, "/metrics")[1]):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals
