# A RayCluster for KubeRay 1.7. See docs/cluster.md. Replace every value that contains REPLACE.
apiVersion: v1
kind: ConfigMap
metadata: {name: wsod, namespace: wsod}
data:
  WSOD_HOME: s3://REPLACE-bucket/wsod
  MLFLOW_TRACKING_URI: http://mlflow:5000
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: wsod, namespace: wsod}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}  # KubeRay generates the token, in a Secret named wsod
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: head
            image: &image REPLACE-registry/wsod:0.6.0
            envFrom: &environment
              - configMapRef: {name: wsod}
              - secretRef: {name: wsod-storage, optional: true}
            resources:
              limits: {cpu: "8", memory: 32Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              envFrom: *environment
              resources:
                limits: {cpu: "14", memory: 48Gi, nvidia.com/gpu: "1"}
---
# Allows ingress only from this namespace and KubeRay's operator.
# kubectl port-forward is not affected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: inside-only, namespace: wsod}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay}
