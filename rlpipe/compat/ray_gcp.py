"""Ray's provider for Compute Engine, less its set-up of the project. The launcher's cluster file names it."""

from typing import Any


class Provider:
    """Ray's own set-up always creates a service account with wide roles, which no machine uses and nothing removes.

    The rest of it finds a key and a subnet, and the cluster file has both.
    """

    def __new__(cls, provider_config: dict[str, Any], cluster_name: str) -> Any:
        from ray.autoscaler._private.gcp.node_provider import GCPNodeProvider

        return GCPNodeProvider(provider_config, cluster_name)

    @staticmethod
    def fillout_available_node_types_resources(config: dict[str, Any]) -> dict[str, Any]:
        return config

    @staticmethod
    def bootstrap_config(config: dict[str, Any]) -> dict[str, Any]:
        """From here on, and on the head, Ray uses its own provider."""
        provider = {key: value for key, value in config["provider"].items() if key != "module"}
        return config | {"provider": provider | {"type": "gcp"}}
