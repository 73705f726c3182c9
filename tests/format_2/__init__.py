"""Checkpoints that 0.3.0 (53129ae) wrote in the second of three epochs: two workers, `Scheduled`, 16 shuffled samples.

`epoch_end` is from that epoch's end, and `mid_epoch` from `every_n_train_steps` at step 12. The three `rescue` files
are from an error after rank 0's sixth batch and rank 1's second: with equal shards, with `balance=True`, and with a
`SubsetRandomSampler`. Never write these files anew.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
