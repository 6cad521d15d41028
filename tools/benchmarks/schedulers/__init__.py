"""kube-scheduler, Nomad and one of our workers, each given the same fleet and the same requests."""
