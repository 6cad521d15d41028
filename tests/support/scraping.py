from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.families = list(text_string_to_metric_families(response.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def total(self, name, **labels):
        named = (one for one in self.samples if one.name == f"scheduler_{name}")
        return sum(one.value for one in named if labels.items() <= one.labels.items())
