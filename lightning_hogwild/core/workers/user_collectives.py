"""Counts the collectives that the user's code calls, by torch's own sequence numbers."""

from typing import Any

import torch.distributed as dist

from lightning_hogwild.core.workers.control import ControlBlock, Field
from lightning_hogwild.core.workers.node import OUR_GROUPS


class UserCollectives:
    def __init__(self, control: ControlBlock) -> None:
        self._control = control
        self._at_start = self._forgotten = self.count()

    @property
    def are_recent(self) -> bool:
        """Whether this worker has entered one since the team last gathered."""
        return self.count() > self._forgotten

    @property
    def were_ever_called(self) -> bool:
        return self.count() > self._at_start

    def forget(self) -> None:
        self._forgotten = self.count()

    def count(self, *, smallest_group: int = 2) -> int:
        """Those that this worker has entered on the default group, and on the groups that the user made."""
        groups: list[Any] = list(dist.distributed_c10d._world.pg_names)
        users = (group for group in groups if group.size() >= smallest_group and group.group_desc != OUR_GROUPS)
        # A group with a backend for each kind of device has no count of its own.
        backends = {group._get_backend(device) for group in users for device in group._device_types}
        return sum(backend._get_sequence_number_for_group() for backend in backends)

    def count_common(self) -> int:
        """Those that need every worker, `new_group` among them. Other counts can't be compared between workers."""
        return self.count(smallest_group=self._control.workers) + dist.get_pg_count()

    def publish(self) -> None:
        """Shows the others that count. A second thread calls it, since a worker that waits in a collective can't."""
        self._control.set(Field.COLLECTIVES, self.count_common())
