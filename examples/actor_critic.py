"""Balance Gymnasium's CartPole with an asynchronous actor-critic agent, as in A3C.

    python -m examples.actor_critic
    python -m examples.actor_critic --workers 4

Each worker plays its own games and updates the one model. The optimizer is the stock Adam, and
`share_optimizer_state=True` does what a hand-written `SharedAdam` is for.
"""

import argparse
from collections import deque
from collections.abc import Sequence
from statistics import mean

import gymnasium as gym
import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader

from examples.demo import quieten_lightning
from lightning_hogwild import HogwildStrategy

GAME = "CartPole-v1"
GAMES_PER_WORKER = 16
MOVES_PER_UPDATE = 32
LEARNING_RATE = 0.004
DISCOUNT = 0.99
TRACE_DECAY = 0.95
ENTROPY_BONUS = 0.01
TEST_GAMES = 20


def _network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, outputs))


class ActorCritic(L.LightningModule):
    """A training step plays a few moves of several games, and learns from them."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = _network(2), _network(1)

    def on_train_start(self) -> None:
        torch.manual_seed(torch.initial_seed() + self.global_rank)  # Each worker draws its own moves.
        self.games = gym.make_vec(GAME, GAMES_PER_WORKER)
        self.observation = torch.from_numpy(self.games.reset(seed=1 + self.global_rank)[0])
        self.over = torch.zeros(GAMES_PER_WORKER, dtype=torch.bool)
        self.scores = torch.zeros(GAMES_PER_WORKER)
        self.last_scores: deque[float] = deque(maxlen=20)

    def on_train_end(self) -> None:
        self.games.close()

    @torch.no_grad()
    def play(self) -> list[Tensor]:
        """For each move and game: observation, action, reward, next observation, and three flags."""
        moves = []
        for _ in range(MOVES_PER_UPDATE):
            before, playing = self.observation, ~self.over  # The move after a game's last only starts a new one.
            action = torch.multinomial(self.actor(before).softmax(1), 1).squeeze(1)
            self.observation, reward, fallen, out_of_time = map(torch.tensor, self.games.step(action.numpy())[:4])
            self.over = fallen | out_of_time
            self.scores += reward
            self.last_scores.extend(self.scores[self.over].tolist())
            self.scores[self.over] = 0
            moves.append((before, action, reward.float(), self.observation, playing, fallen, self.over))
        return [torch.stack(column) for column in zip(*moves, strict=True)]

    def training_step(self, _: Tensor) -> Tensor:
        before, action, reward, after, playing, fallen, over = self.play()
        value = self.critic(before).squeeze(2)
        with torch.no_grad():  # Generalised advantage estimation, with rewards scaled so that values lie in 0..1.
            advantage = (1 - DISCOUNT) * reward + DISCOUNT * self.critic(after).squeeze(2) * ~fallen - value
            for move in reversed(range(MOVES_PER_UPDATE - 1)):
                advantage[move] += DISCOUNT * TRACE_DECAY * advantage[move + 1] * ~over[move]
            target = value + advantage
            advantage = (advantage - advantage[playing].mean()) / (advantage[playing].std() + 1e-3)
        policy = Categorical(logits=self.actor(before))
        loss = (value - target).square() - policy.log_prob(action) * advantage - ENTROPY_BONUS * policy.entropy()
        if self.last_scores:
            self.log("score", mean(self.last_scores), prog_bar=True)
        return loss[playing].mean()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), lr=LEARNING_RATE)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@torch.no_grad()
def mean_score(actor: nn.Module) -> float:
    """How many moves the pole stays up in new games, when the actor always takes its likeliest action."""
    games = gym.make_vec(GAME, TEST_GAMES)
    observation, _ = games.reset(seed=0)
    playing, moves = torch.ones(TEST_GAMES, dtype=torch.bool), 0
    while playing.any():
        observation, _, fallen, out_of_time, _ = games.step(actor(torch.from_numpy(observation)).argmax(1).numpy())
        moves += int(playing.sum())
        playing &= ~torch.from_numpy(fallen | out_of_time)
    games.close()
    return moves / TEST_GAMES


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.actor_critic",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--workers", type=int, default=2, help="the Trainer's devices (default: %(default)s)")
    add("--updates", type=int, default=400, help="over all workers (default: %(default)s)")
    add("--start-method", choices=("popen", "spawn", "fork"), default="popen", help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.updates < 1:
        parser.error(f"--updates must be at least 1, not {args.updates}")
    quieten_lightning()
    L.seed_everything(args.seed, verbose=False)

    agent = ActorCritic()
    trainer = L.Trainer(
        strategy=HogwildStrategy(share_optimizer_state=True, start_method=args.start_method),
        accelerator="cpu",
        devices=args.workers,
        max_epochs=1,
        callbacks=[TQDMProgressBar(refresh_rate=20)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(agent, DataLoader(range(args.updates)))  # The games are the data: the loader only counts updates.
    if trainer.is_global_zero:
        print(f"mean score in {TEST_GAMES} new games: {mean_score(agent.actor):.0f} of 500")


if __name__ == "__main__":
    main()
