"""The wandb workspace for rlpipe's metrics. It needs the `dashboard` extra."""

from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from rlpipe.runtime.loggers.wandb_run import BY_EPSILON, VIDEO
from rlpipe.spec import metrics as m
from rlpipe.spec.lineup import prefix_of

_RUNGS = [f"{m.LADDER_PREFIX}{index}" for index in range(4)]
_POLICIES = [f"{m.EXPLORATION_PREFIX}policy/{index}" for index in range(4)]


def make_workspace(entity: str, project: str) -> workspaces.Workspace:
    by_epsilon = panels.CustomChart.from_table(
        f"{BY_EPSILON}_table", {"x": "epsilon", "y": "return"}, {"title": "Return against epsilon"}
    )
    by_epsilon.chart_name = "wandb/line/v0"
    sections: dict[str, list[Any]] = {
        "Return": [
            _line("Evaluation return against env steps", m.EVAL_RETURN, x=m.EVAL_STEPS),
            _line("Evaluation return against wall time", m.EVAL_RETURN, x=m.TIME),
            panels.MediaBrowser(title="The best policy so far", media_keys=[VIDEO]),
            _line("Training return against env steps", m.RETURN),
            _line("Training return against wall time", m.RETURN, x=m.TIME),
            _line("Episode length", m.LENGTH),
            _line("Evaluation episode length", m.EVAL_LENGTH, x=m.EVAL_STEPS),
            _line("Evaluation success rate", m.EVAL_SUCCESS, x=m.EVAL_STEPS),
            _line("Training success rate", m.SUCCESS),
        ],
        "Self-play": [
            _line("Elo rating", m.EVAL_ELO, x=m.EVAL_STEPS),
            _line("Against the opponent", m.EVAL_WINS, m.EVAL_DRAWS, m.EVAL_LOSSES, x=m.EVAL_STEPS),
            _line("Win rate against the pool", m.EVAL_POOL_WINS, x=m.EVAL_STEPS),
        ],
        "Policies": [
            _each_policy("Evaluation return of each policy", m.EVAL_RETURN, x=m.EVAL_STEPS),
            _each_policy("Training return of each policy", m.RETURN),
            _each_policy("Loss of each policy", m.LOSS),
        ],
        "Exploration": [
            by_epsilon,
            _line("Return by epsilon (rung 0 explores most)", *(f"{rung}/episode_return_mean" for rung in _RUNGS)),
            _line("Epsilon of each rung", *(f"{rung}/epsilon" for rung in _RUNGS), log=True),
            _line("Novelty bonus (Agent57)", f"{m.EXPLORATION_PREFIX}bonus"),
            _line("The bandit's choices (policy 0 exploits)", *(f"{policy}/share" for policy in _POLICIES)),
            _line("Return by policy", *(f"{policy}/episode_return_mean" for policy in _POLICIES)),
        ],
        "Throughput": [
            _line("Env steps per second", m.SAMPLED_RATE),
            _line("Updates per second", m.UPDATE_RATE),
            _line("Waiting, as a share of time", m.RUNNER_WAIT, m.LEARNER_WAIT),
            _line("Policy lag, in updates", m.POLICY_LAG),
            _line("Healthy env runners", m.HEALTHY),
        ],
        "Replay": [
            _line("Replay size, in env steps", m.REPLAY_SIZE),
            _line("Replay memory, in bytes", m.REPLAY_BYTES),
            _line("Mean priority", m.PRIORITY),
        ],
        "Learner": [
            _line("Loss", m.LOSS),
            _line("Q-values", f"{m.LEARNER_PREFIX}q_mean"),
            _line("TD error", f"{m.LEARNER_PREFIX}td_error"),
            _line("Gradient norm", m.GRAD_NORM, log=True),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="rlpipe",
        sections=[workspaces.Section(name=name, panels=its, is_open=True) for name, its in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis=m.SAMPLED, max_runs=50),
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Metric("Group")]),
    )


def _each_policy(title: str, key: str, x: str = m.SAMPLED) -> panels.LinePlot:
    """A panel with a line for each policy. It matches by regex, since the policies' names are not known in advance."""
    panel = _line(title, x=x)
    panel.metric_regex = f"^{prefix_of('[^/]+')}{key}$"
    return panel


def _line(title: str, *keys: str, x: str = m.SAMPLED, log: bool = False) -> panels.LinePlot:
    return panels.LinePlot(
        title=title,
        x=x,
        y=list(keys),
        title_x="seconds of training" if x == m.TIME else "env steps",
        log_y=log,
        groupby_aggfunc="mean",
        groupby_rangefunc="minmax",
    )
