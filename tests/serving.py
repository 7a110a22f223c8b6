"""Central inference without Ray: the real server and the runners' real end of it, in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor

from rlpipe.acting.inference import InferenceServer
from rlpipe.runtime.ray.inference import RemoteExplorer


class Table:
    """A server that acts once every runner's thread has brought its question."""

    def __init__(self, job, runners):
        self.server, self.questions = InferenceServer(job), {}
        self.barrier = threading.Barrier(runners, self.answer, timeout=60)

    def seat(self, *arguments):
        """A runner's `make_explorer`."""
        return _Seated(self, *arguments)

    def sample(self, runners, weights):
        """A fragment of each runner. One that has its own keeps the others company until they have theirs."""

        def sample(runner):
            fragment = runner.sample(weights)
            self.barrier.wait()
            while self.actions:
                self.barrier.wait()
            return fragment

        self.server.load(weights)
        with ThreadPoolExecutor(len(runners)) as pool:
            return list(pool.map(sample, runners))

    def answer(self):
        questions, self.questions = self.questions, {}
        self.actions = dict(zip(questions, self.server.act(list(questions.values())), strict=True))

    def join(self, *arguments):
        explorer = self.server.join(*arguments)
        return explorer.whole_stacks, explorer.has_memory

    def load(self, weights, policy):
        return self.server.version_of(policy)

    def act(self, question):
        self.questions[question.index] = question
        self.barrier.wait()
        return self.actions[question.index], 0

    def postprocess(self, question, rows):
        return self.server.postprocess(question, rows)


class _Seated(RemoteExplorer):
    def _call(self, method, *arguments, patience=None):
        return getattr(self._server, method)(*arguments)
