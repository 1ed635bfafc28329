"""Ray Data on tables: CSV files in a relative folder, groups, a preprocessor, and files in /tmp."""

import tempfile
from pathlib import Path

import pandas as pd
import ray
from ray.data.aggregate import Count, Sum
from ray.data.expressions import col
from ray.data.preprocessors import MinMaxScaler

CITIES = ["Oslo", "São Paulo", "東京"]

Path("trips").mkdir()
for month in range(3):
    numbers = range(month * 100, month * 100 + 100)
    trips = pd.DataFrame({"city": [CITIES[number % 3] for number in numbers], "km": numbers})
    trips.to_csv(f"trips/{month}.csv", index=False)

trips = ray.data.read_csv("trips").filter(expr=col("km") >= 30).with_column("fare", col("km") * 2)
totals = trips.groupby("city").aggregate(Count(), Sum("fare")).sort("city").take_all()
assert [row["count()"] for row in totals] == [90, 90, 90]

longest = trips.groupby("city").map_groups(lambda group: group.nlargest(1, "km"), batch_format="pandas")
assert sorted(row["km"] for row in longest.iter_rows()) == [297, 298, 299]

training, held_out = trips.train_test_split(0.2, shuffle=True, seed=0)
assert (training.count(), held_out.count()) == (216, 54)
assert MinMaxScaler(["km"]).fit_transform(trips).max("km") == 1

with tempfile.TemporaryDirectory() as folder:
    trips.write_parquet(folder, partition_cols=["city"])
    assert sorted(ray.data.read_parquet(folder).unique("city")) == CITIES
    assert sorted(set(pd.read_parquet(folder)["city"])) == CITIES

trips.repartition(1).write_json("report")
(report,) = Path("report").iterdir()
assert len(pd.read_json(report, lines=True)) == 270
print("RESULT", [row["sum(fare)"] for row in totals])
