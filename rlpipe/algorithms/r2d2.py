"""R2D2 (Kapturowski et al., 2019): recurrent Q-learning on sequences, with stored state and burn-in."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.q_learning import QLearning, QSettings, is_current
from rlpipe.algorithms.reward_unit import add_reward_unit, as_input
from rlpipe.networks.choices import mask_of
from rlpipe.networks.custom import make_network
from rlpipe.networks.layers import QHead
from rlpipe.networks.recurrent import CoreChoice, make_core
from rlpipe.ops.losses import sequence_priority
from rlpipe.ops.rescaling import rescale, unscale
from rlpipe.ops.returns import n_step_return
from rlpipe.replay.sequences import Sequences, SequenceView
from rlpipe.replay.sizes import state_bytes
from rlpipe.spec.config import NetworkConfig, ReplayConfig
from rlpipe.spec.fragment import NO_ITEM
from rlpipe.spec.section import Count, Fraction, NonNegative, Whole
from rlpipe.spec.spaces import EnvSpec


class R2D2Settings(QSettings):
    """The settings of Q-learning with a recurrent core.

    Attributes:
        batch_size: The sequences that one update trains on.
        sequence_length: The trained steps in a sequence. The gradient reaches no further back, so make it span what
            must be remembered.
        burn_in: The steps before a sequence that only warm up the recurrent state, and are not trained on.
        overlap: The steps that neighbouring sequences share, which must be fewer than `sequence_length`. `null` is half
            of `sequence_length`.
        stored_state: True starts each sequence, or its burn-in, from the state that the runner had there. False starts
            it from zeros.
        core: The recurrent core. A mapping with a `_target_` names one of your own. See
            docs/extending.md#a-recurrent-core.
        core_size: The width of the recurrent core.
        feed_reward: Whether the core gets the previous reward. If it does, `policy.act` needs that reward too, so set
            it to false for a policy that will be deployed without rewards.
        skip_connection: Whether the head also sees the encoder's features, so that it need not wait for the core to
            learn to pass them on.
        value_rescaling: Whether the network learns h(Q) in place of Q, where h(x) = sign(x) (sqrt(abs(x) + 1) - 1) +
            0.001 x.
        priority_eta: A sequence's priority is eta times its largest absolute TD error, plus (1 - eta) times its mean
            absolute TD error.
        sum_over_time: True sums the loss over each sequence, as the paper does. False averages it over the steps.
        reward_prediction: The weight of a second loss, on a prediction of each step's reward. A reward is far less
            noisy than a return, so the core learns sooner what to remember. 0 turns it off.
    """

    _fixed: ClassVar[tuple[str, ...]] = ("reward_prediction",)

    sequence_length: Count
    burn_in: Whole
    overlap: Whole | None
    stored_state: bool
    core: CoreChoice
    core_size: Count
    feed_reward: bool = True
    skip_connection: bool
    value_rescaling: bool
    priority_eta: Fraction
    sum_over_time: bool
    reward_prediction: NonNegative = 0.0

    @property
    def stride(self) -> int:
        return self.sequence_length - (self.sequence_length // 2 if self.overlap is None else self.overlap)

    @model_validator(mode="after")
    def _sequences_advance(self) -> Self:
        if self.stride < 1:
            raise ValueError(
                f"algorithm.overlap={self.overlap} is not below algorithm.sequence_length={self.sequence_length}.\n"
                "Lower the overlap, or use null for half the length"
            )
        return self


class RecurrentQ(nn.Module):
    """R2D2's module. Its Q-values are in units of `reward_unit`, and are rescaled if `value_rescaling` is on."""

    reward_unit: Tensor
    has_unit: Tensor
    choice: Tensor
    option: Tensor

    def __init__(self, settings: R2D2Settings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.num_actions, self.skip = spec.actions.n, settings.skip_connection
        self.feeds_reward = settings.feed_reward
        # For each output, the discrete choice that it belongs to, and its index among that choice's options.
        choices = torch.tensor(spec.actions.choices)
        self.register_buffer("choice", torch.arange(len(choices)).repeat_interleave(choices), persistent=False)
        self.register_buffer("option", torch.cat([torch.arange(n) for n in spec.actions.choices]), persistent=False)
        self.encoder = make_network(spec, net)
        self.core = make_core(settings.core, self.encoder.size + self.num_actions + 1, settings.core_size)
        self.size = settings.core_size + self.skip * self.encoder.size
        self.head: nn.Module = QHead(self.size, self.num_actions, net.head_hidden, settings.dueling, net.layer_norm)
        self.reward_head = nn.Linear(self.size, self.num_actions) if settings.reward_prediction else None
        add_reward_unit(self)

    def embed(self, obs: dict[str, Tensor], prev_action: Tensor, prev_reward: Tensor) -> Tensor:  # [T, B, ...]
        features = self.encoder({name: x.flatten(0, 1) for name, x in obs.items()}).unflatten(0, prev_reward.shape)
        chosen = prev_action.unsqueeze(-1) if prev_action.ndim == 2 else prev_action[..., self.choice]
        action = chosen == self.option  # one-hot, and all zeros for the blank action -1
        return torch.cat([features, action.float(), as_input(prev_reward, self.reward_unit, self.feeds_reward)], -1)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:  # [T, B, F], [B, S] -> [T, B, size], [B, S]
        output, state = self.core(x, state)
        return torch.cat([output, x[..., : self.encoder.size]], -1) if self.skip else output, state

    def action_values(self, features: Tensor, mask: Tensor | None) -> Tensor:  # [..., size], [..., A] -> [..., A]
        return self.head(features) if mask is None else self.head(features, mask)


class R2D2(QLearning[R2D2Settings, RecurrentQ]):
    """R2D2, on `Sequences`.

    Its module has an `encoder`, a `core`, and a `head` that maps `module.size` features to action values. The values
    are in units of `module.reward_unit`, and are rescaled if `value_rescaling` is on.
    """

    settings_type: ClassVar[type[R2D2Settings]] = R2D2Settings
    traceable = True

    def __init__(self, settings: R2D2Settings, spec: EnvSpec, network: NetworkConfig) -> None:
        super().__init__(settings, spec, network)
        self.reads_reward = settings.feed_reward
        # The size of a core's state is known only once it is built. For a user's core, it may depend on the input size.
        with torch.random.fork_rng(devices=[]):
            core = make_core(settings.core, 1, settings.core_size) if isinstance(settings.core, str) else None
            self.state_size = (core or RecurrentQ(settings, spec, network).core).state_size

    def make_module(self) -> RecurrentQ:
        return RecurrentQ(self.settings, self.spec, self.network)

    def view(self) -> SequenceView:
        return SequenceView(self.settings.sequence_length, self.settings.burn_in, self.settings.n_step)

    def batch_steps(self) -> int:
        return self.settings.batch_size * self.settings.sequence_length

    def replay_bytes_per_step(self, replay: ReplayConfig) -> int:
        states = self.settings.stored_state * state_bytes(self.state_size) // self.settings.stride
        return super().replay_bytes_per_step(replay) + states

    def state_lag(self) -> int | None:
        return self.settings.burn_in if self.settings.stored_state else None

    def decide(self, module: RecurrentQ, inputs: Inputs) -> Decision[Tensor]:
        features, state = self._step(module, inputs)
        q = module.action_values(features, inputs.action_mask)  # [B, A]
        value, action = self._values.best(q), self._values.greedy(q)
        return Decision(action, self._plain(value) * module.reward_unit, state, {"q": q})

    def first_priorities(self, module: RecurrentQ, rows: Mapping[str, Tensor]) -> Tensor:
        """A sequence starts at an episode's first step and every `stride` steps after, so every step is trained on."""
        length, final = self.settings.sequence_length, rows["final"]
        count = len(final) - (length + self.settings.n_step - 1)
        error = self._first_errors(module, rows)

        def sequences(x: Tensor) -> Tensor:  # [rows, B] -> [L, count, B]
            return x.unfold(0, length, 1)[:count].movedim(-1, 0)

        priority = sequence_priority(sequences(error), sequences(final).cumsum(0) == 0, self.settings.priority_eta)
        starts = ~final[:count] & (rows["episode_step"][:count] % self.settings.stride == 0)
        return priority.masked_fill(~starts, NO_ITEM)

    def loss(self, module: RecurrentQ, target: RecurrentQ, batch: Sequences, weights: Tensor) -> Loss:
        return self.td_loss(module, target, batch, weights, self.unroll(module, batch))

    def td_loss(
        self, module: RecurrentQ, target: RecurrentQ, batch: Sequences, weights: Tensor, features: Tensor
    ) -> Loss:
        """Compute `loss` from the `features` that `unroll` gave for `module`, so that another loss can share them.

        Args:
            module: The module that is trained.
            target: Its frozen copy.
            batch: B sequences.
            weights: `[B]`, their importance weights.
            features: `[L + n, B, module.size]`.
        """
        length, values, q_all = self.settings.sequence_length, self._values, self.q_values(module, batch, features)
        with torch.no_grad():  # double Q: the online network picks the action, and the target network values it
            q_next = q_all if is_current(target) else self.q_values(target, batch, self.unroll(target, batch))
            value = values.of(q_next, values.greedy(q_all))
            q_target = self._target(batch.reward / module.reward_unit, batch.terminated, batch.final, value)[:length]
        q, mask = values.of(q_all[:length], batch.action[:length]), ~batch.final[:length]  # [L, B]
        q_target = self.widen_gap(q_target, q, values.best(q_all[:length].detach()))
        error = (q_target - q.detach()).abs()
        steps = mask.sum()
        count = steps.new_full((), len(weights)) if self.settings.sum_over_time else steps
        total = self.penalty((q_target - q).flatten(), (weights * mask / count).flatten())
        total = total + self.reward_loss(module, batch, features, weights * mask / count)
        q_mean = (self._plain(q.detach()) * mask).sum() * module.reward_unit / steps
        metrics = {"q_mean": q_mean, "td_error": (error * mask).sum() / steps}
        return Loss(total, sequence_priority(error, mask, self.settings.priority_eta), metrics, count)

    def reward_loss(self, module: RecurrentQ, batch: Sequences, features: Tensor, shares: Tensor) -> Tensor | float:
        """The weighted error of the predicted rewards, or 0 without `reward_prediction`.

        Args:
            module: The module that is trained.
            batch: B sequences.
            features: `[L + n, B, module.size]`.
            shares: `[L, B]`, each trained step's weight.
        """
        if not self.settings.reward_prediction:
            return 0.0
        assert module.reward_head is not None
        length = self.settings.sequence_length
        predicted = self._values.of(module.reward_head(features[:length]), batch.action[:length])  # [L, B]
        error = rescale(batch.reward[:length] / module.reward_unit) - predicted
        return self.settings.reward_prediction * (shares * error.square()).sum()

    def q_values(self, module: RecurrentQ, batch: Sequences, features: Tensor) -> Tensor:
        """The action values `[L + n, B, A]` for the `features` from `unroll`. Masked actions get a very low value."""
        mask = mask_of(self.spec, batch.obs)
        return module.action_values(features, None if mask is None else mask[self.settings.burn_in :])

    def unroll(self, module: RecurrentQ, batch: Sequences) -> Tensor:
        """The features `[L + n, B, module.size]` from the first trained row on. No gradient reaches the burn-in.

        Args:
            module: The module that is trained, or the target network.
            batch: B sequences.
        """
        start, end = self.settings.burn_in, self.settings.burn_in + self.settings.sequence_length

        def embed(rows: slice) -> Tensor:
            obs = {name: x[rows] for name, x in batch.obs.items()}
            return module.embed(obs, batch.prev_action[rows], batch.prev_reward[rows])

        with torch.no_grad():  # the burn-in and bootstrap rows need no backward pass through the encoder
            state = batch.state
            if state is None:
                state = batch.reward.new_zeros(len(batch.blank_rows), self.state_size)
            if start:
                state = module.core.burn_in(embed(slice(start)), state, batch.blank_rows)
            after = embed(slice(end, None))
        return module(torch.cat([embed(slice(start, end)), after]), state)[0]

    def _step(self, module: RecurrentQ, inputs: Inputs) -> tuple[Tensor, Tensor]:  # [B, module.size], [B, S]
        obs = {name: x.unsqueeze(0) for name, x in inputs.obs.items()}
        features, state = module(module.embed(obs, inputs.prev_action[None], inputs.prev_reward[None]), inputs.state)
        return features[0], state

    def _first_errors(self, module: RecurrentQ, rows: Mapping[str, Tensor]) -> Tensor:  # [T, B] -> [T - 1, B]
        reward, q = rows["reward"] / module.reward_unit.item(), rows["q_taken"][:-1]
        target = self._target(reward, rows["terminated"], rows["final"], rows["q_max"])
        return (self.widen_gap(target, q, rows["q_max"][:-1]) - q).abs()

    def _target(
        self, reward: Tensor, terminated: Tensor, final: Tensor, value: Tensor, gamma: Tensor | None = None
    ) -> Tensor:  # [T, B, ...] -> [T - 1, B, ...]
        discount = (self.settings.gamma if gamma is None else gamma) * ~terminated[:-1]
        target = n_step_return(reward[:-1], discount, self._plain(value), self.settings.n_step, final[:-1])
        return rescale(target) if self.settings.value_rescaling else target

    def _plain(self, q: Tensor) -> Tensor:
        return unscale(q) if self.settings.value_rescaling else q
