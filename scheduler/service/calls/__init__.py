"""One module for each family of calls. Importing them declares them."""

from scheduler.service.calls import claims, explaining, hosts, policy, selecting

__all__ = ["claims", "explaining", "hosts", "policy", "selecting"]
