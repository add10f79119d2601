"""The installation's password and certificates, which a chart cannot render without a cluster."""
