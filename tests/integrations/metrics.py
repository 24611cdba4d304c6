from prometheus_client.parser import text_string_to_metric_families


class Metrics:
    """A scrape, read by Prometheus's own parser."""

    def __init__(self, body):
        families = text_string_to_metric_families(body.decode())
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the matching samples, or None if there are none."""
        values = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None
