"""Tasks: nested calls, a shared array, waiting, streamed results, retries, errors and cancelling."""

import time

import numpy as np
import ray

ray.init()


@ray.remote
def merge_sort(numbers):
    if len(numbers) <= 25:
        return sorted(numbers)
    middle = len(numbers) // 2
    left, right = ray.get([merge_sort.remote(numbers[:middle]), merge_sort.remote(numbers[middle:])])
    return sorted(left + right)


@ray.remote(num_returns=2)
def extremes(matrix, row):
    return int(matrix[row].min()), int(matrix[row].max())


@ray.remote
def squares(count):
    for number in range(count):
        yield number * number


@ray.remote
class Counter:
    count = 0

    def next(self):
        self.count += 1
        return self.count


@ray.remote(max_retries=3, retry_exceptions=[ConnectionError])
def flaky(attempts):
    attempt = ray.get(attempts.next.remote())
    if attempt < 3:
        raise ConnectionError
    return attempt


@ray.remote
def look_up(key):
    return {}[key]


@ray.remote
def sleep():
    time.sleep(600)


shuffled = np.random.default_rng(0).permutation(100).tolist()
assert ray.get(merge_sort.remote(shuffled)) == list(range(100))

matrix = ray.put(np.arange(4_000_000).reshape(4, -1))
pending, maxima = [extremes.remote(matrix, row)[1] for row in range(4)], []
while pending:
    done, pending = ray.wait(pending)
    maxima += ray.get(done)
assert sorted(maxima) == [999_999, 1_999_999, 2_999_999, 3_999_999]

assert [ray.get(square) for square in squares.remote(5)] == [0, 1, 4, 9, 16]
assert ray.get(flaky.remote(Counter.remote())) == 3

errors = []
sleeper = sleep.remote()
ray.cancel(sleeper)
for failing in (look_up.remote("absent"), sleeper):
    try:
        ray.get(failing)
    except (KeyError, ray.exceptions.TaskCancelledError) as error:
        errors.append(isinstance(error, KeyError))
assert errors == [True, False]

ray.shutdown()
ray.init()
assert ray.get(merge_sort.remote([2, 1])) == [1, 2]
ray.shutdown()
print("RESULT", sum(maxima))
