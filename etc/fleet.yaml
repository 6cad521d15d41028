# An example fleet file: scheduler apply etc/fleet.yaml

stacks:
  pack-gpus:                                         # the built-in gpu-packing goes further
    filters: [ComputeCapabilitiesFilter, ImagePropertiesFilter]
    weighers: {GPUWeigher: -1.0, RAMWeigher: -0.1}   # negative packs, which keeps whole hosts free

aggregates:
  gpu:
    hosts: [gpu-*]
    stack: pack-gpus
    accepts: {extra_specs: {gpus: "*"}}              # only flavors that ask for GPUs
  # Every other host is in the aggregate "default".

flavors:
  m1.small: {vcpus: 1, memory_mb: 2048, root_gb: 20}
  cg1.small:
    vcpus: 2
    memory_mb: 2048
    root_gb: 10
    extra_specs: {gpus: "= 1", gpu_arch: "s== fermi"}

disabled:
  gpu-03: fan repair

# Real nodes describe themselves through `scheduler agent`. These let you try things without any.
hosts:
  - name: gpu-01
    topology: {zone: z1, rack: r7}
    capabilities: {cpu_arch: x86_64, gpu_arch: fermi}
    inventory: {DISK_GB: 2000}
    children:
      - name: numa0
        traits: [HW_NUMA_ROOT]
        inventory: {VCPU: 32, MEMORY_MB: {total: 131072, reserved: 2048}}
        children:
          - {name: gpu0, inventory: {PGPU: 1}}
          - {name: gpu1, inventory: {PGPU: 1}}
      - name: numa1
        traits: [HW_NUMA_ROOT]
        inventory: {VCPU: 32, MEMORY_MB: 131072}
        children:
          - {name: gpu2, inventory: {PGPU: 1}}
          - {name: gpu3, inventory: {PGPU: 1}, fault: fell off the bus}
  - name: gpu-02
    topology: {zone: z1, rack: r7}
    capabilities: {cpu_arch: x86_64, gpu_arch: fermi}
    inventory: {VCPU: 16, MEMORY_MB: 65536, DISK_GB: 1000, PGPU: {total: 2, step_size: 0.001}}
  - name: gpu-03
    topology: {zone: z2, rack: r1}
    capabilities: {cpu_arch: x86_64, gpu_arch: kepler}
    inventory: {VCPU: 16, MEMORY_MB: 65536, DISK_GB: 1000, PGPU: 2}
  - name: cpu-01
    topology: {zone: z1, rack: r8}
    inventory: {VCPU: {total: 32, allocation_ratio: 4.0}, MEMORY_MB: 131072, DISK_GB: 1000}
