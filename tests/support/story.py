"""What the demo must tell, with a broker or without."""


def assert_tells_the_story(output):
    story = [
        "web-1 -> cpu-0",
        "web-2 -> cpu-0",
        "train-1 -> gpu-02",
        "train-3 -> gpu-01 (GPUs left there: 0)",
        "train-4 is refused: aggregate 'gpu': of 3 hosts, 1 without gpu_arch",
        "train-4 -> gpu-02",
    ]
    places = [output.index(line) for line in story]
    assert places == sorted(places)
    assert "-> cpu-01" in output and "-> cpu-02" in output
