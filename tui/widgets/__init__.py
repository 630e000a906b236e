"""Each widget owns its keys, and sends typed messages up."""
