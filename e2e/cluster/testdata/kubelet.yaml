apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
# Its server gives logs and exec. Nothing outside the box can reach it.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volumeplugins
# Check the machine-wide sysctls, and never write them.
protectKernelDefaults: true
# Ask for no more than an ordinary process has.
oomScoreAdj: 0
maxOpenFiles: 4096
# The disk is the machine's, however full, and no image can be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 10Mi}
