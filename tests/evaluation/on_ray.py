"""The script that test_ray.py runs inside a network namespace."""

import json
import sys
from contextlib import closing
from pathlib import Path

import psutil

from owlbench import InvalidImageError
from owlbench_eval import evaluate
from owlbench_eval.session import configure_ray


def main(dataset, model, cache_directory):
    observed = {"killed": 0}

    def kill_actors_during_encoding(items, total, description):
        for index, item in enumerate(items):
            if description == "Encoding images" and index == 2:
                listening = [
                    connection.laddr.ip
                    for connection in psutil.net_connections()
                    if connection.status == "LISTEN"
                ]
                observed["listening"] = sorted(set(listening))
                for process in psutil.Process().children(recursive=True):
                    if "MapWorker" in " ".join(process.cmdline()):
                        process.kill()
                        observed["killed"] += 1
            yield item

    configure_ray("local")
    from owlbench_eval.encoding import ray_cluster

    ray_cluster._VIEWS_PER_BLOCK["cpu"] = 2
    options = {"device": "cpu", "precision": "float32", "cache": Path(cache_directory)}
    with closing(ray_cluster.RayEncoder("local", model, **options)) as encoder:
        report = evaluate(
            dataset,
            Path(dataset).with_name("staged.yaml"),
            ray="local",
            model=model,
            progress=kill_actors_during_encoding,
            **options,
        )
        image_path = Path(dataset).with_name("images") / "000.png"
        results = encoder.embed_images(
            [image_path.read_bytes(), Path(dataset), image_path.with_name("absent.png")]
        )
        observed["results"] = [
            str(result) if isinstance(result, InvalidImageError) else result.width for result in results
        ]
    print(json.dumps({**observed, "metrics": json.loads(report.to_json())["runs"][0]["metrics"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
