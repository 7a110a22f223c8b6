"""Ray's node provider for Compute Engine, without its step that sets up the project.

The cluster file that the launcher writes names this class.
"""

from typing import Any


class Provider:
    """Skips Ray's set-up, which always creates a service account with broad roles that nothing uses or removes.

    The set-up's other job is to find an SSH key and a subnet, and our cluster file already gives both.
    """

    def __new__(cls, provider_config: dict[str, Any], cluster_name: str) -> Any:
        from ray.autoscaler._private.gcp.node_provider import GCPNodeProvider

        return GCPNodeProvider(provider_config, cluster_name)

    @staticmethod
    def fillout_available_node_types_resources(config: dict[str, Any]) -> dict[str, Any]:
        return config

    @staticmethod
    def bootstrap_config(config: dict[str, Any]) -> dict[str, Any]:
        """Switch the config to Ray's own GCP provider, for the rest of the launch and on the head node."""
        provider = {key: value for key, value in config["provider"].items() if key != "module"}
        return config | {"provider": provider | {"type": "gcp"}}
