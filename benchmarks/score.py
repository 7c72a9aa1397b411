"""Compares scoring throughput with the peers. `python -m benchmarks.score`"""

import json

from benchmarks import score_engines, score_lazy
from benchmarks.corpora import get_data_directory

if __name__ == "__main__":
    ratios = {}
    for name, benchmark in {"lazy": score_lazy, "engines": score_engines}.items():
        result = benchmark.measure(get_data_directory())
        ratios |= result.pop("ratios")
        print(json.dumps({name: result}), flush=True)
    print(json.dumps({"name": "score", "ratios": {peer: round(ratio, 2) for peer, ratio in ratios.items()}}))
