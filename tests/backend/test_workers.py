import pytest

from bitwright.backend.workers import Worker, WorkerLostError, WorkerPool


class Member(Worker):
    def __init__(self, lives):
        self.lives, self.took = lives, []

    def capacity(self):
        raise NotImplementedError

    def perform(self, work, context, task, threads):
        if len(self.took) == self.lives:
            raise WorkerLostError
        self.took.append(task)
        return work(context, task)


def test_the_tasks_of_a_lost_worker_go_to_the_others():
    members, done = [Member(0), Member(99)], []
    team = WorkerPool(members)
    team.run(lambda *_: None, None, [(team.owner(layer, 8), layer) for layer in range(8)], done.append)
    assert sorted(done) == list(range(8)) and members[1].took[:4] == [4, 5, 6, 7]
    assert team.call(lambda _, task: -task, None, 3, owner=0) == -3


def test_a_team_without_workers_says_so_and_a_failure_reaches_the_caller():
    with pytest.raises(KeyError):
        WorkerPool([Member(1)], KeyError).run(lambda *_: None, None, [(0, 1), (0, 2)], print)
    with pytest.raises(ZeroDivisionError):
        WorkerPool([Member(9), Member(9)]).run(lambda _, task: 1 / task, None, [(0, 1), (1, 0)], lambda _: None)
