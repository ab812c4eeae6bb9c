# An MLflow server for the cluster. It has no authentication, so it requires the NetworkPolicy
# in kuberay.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: mlflow, namespace: wsod}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow, namespace: wsod}
spec:
  replicas: 1
  strategy: {type: Recreate}  # only one pod may open the SQLite file
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      enableServiceLinks: false  # or Kubernetes would set MLFLOW_PORT to a URL
      containers:
        - name: mlflow
          image: REPLACE-registry/wsod:0.6.0
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
            - --backend-store-uri=sqlite:////data/mlflow.db
            - --artifacts-destination=/data/artifacts
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: mlflow}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow, namespace: wsod}
spec:
  type: ClusterIP
  selector: {app: mlflow}
  ports:
    - {port: 5000}
