"""Ray's provider of nodes that are processes on this machine, with a folder of code for each node."""

import functools
import uuid
from unittest import mock

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    """A node deletes and unpacks a job's working directory when it first needs it. Ray's fake nodes all use the same
    path, so a node that joins a running job would delete the directory of the workers on the other nodes.
    """

    def _create_node_with_resources_and_labels(self, *arguments):
        own_folder = functools.partial(
            parameter.RayParams, runtime_env_dir_name=f"runtime_resources_{uuid.uuid4().hex}"
        )
        with self.lock, mock.patch.object(parameter, "RayParams", own_folder):
            super()._create_node_with_resources_and_labels(*arguments)
