# Two simple stacks to compare others with: scheduler replay TRACE --fleet etc/baselines.yaml ...

stacks:
  random:
    driver: chance
    filters: [ComputeCapabilitiesFilter]
  best-fit:
    filters: [ComputeCapabilitiesFilter]
    weighers: {GPUWeigher: -1.0, CPUWeigher: -1.0}
