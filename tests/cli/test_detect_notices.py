import json

from owlbench_server.rpc import serving
from tests.samples import write_photos


def test_prompt_notices_and_best_scores_go_to_stderr(run_cli, tiny_detector, tmp_path):
    paths, prompts = write_photos(tmp_path, 2), ["dog . tv remote .", "猫"]
    with serving(tiny_detector) as address:
        flags = ["-p", prompts[0], "-p", prompts[1], "--threshold", 1, "--json", "--server", address]
        result = run_cli("detect", tmp_path, *flags)
    assert result.returncode == 0
    assert [image["detections"] for image in json.loads(result.stdout)["images"]] == [[], []]
    assert result.stderr.count("read as one prompt") == 1
    assert "-p dog -p 'tv remote'" in result.stderr
    assert "reads English" in result.stderr
    for prompt in prompts:
        best_score = max(tiny_detector.detect(path, prompt, threshold=0).scores[0] for path in paths)
        assert f"{prompt!r} {best_score:.3g}" in result.stderr
    assert "Try --threshold 0." in result.stderr
