# Workers with a card each, added to the cluster of cluster.yaml. Build the image with a cuda extra.
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: formlets-gpu
spec:
  cluster: formlets
  worker:
    replicas: 2
    spec:
      containers:
        - name: worker
          image: formlets
          args:
            [dask, worker, "tls://formlets-scheduler:8786", --name, $(DASK_WORKER_NAME), --protocol, tls,
             --preload, formlets.engine.tls, --preload-nanny, formlets.engine.tls,
             --nthreads, "8", --resources, GPU=1, --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          env:
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /tls/cert.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /tls/cert.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY, value: /tls/key.pem}
          resources:
            requests: {cpu: "8", memory: 8Gi}
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      volumes:
        - {name: tls, secret: {secretName: formlets-tls}}
        - {name: data, persistentVolumeClaim: {claimName: formlets-data}}
