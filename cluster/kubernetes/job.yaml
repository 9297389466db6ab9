# Runs the command on the cluster of cluster.yaml, so that you can log out. A retry resumes the run.
apiVersion: batch/v1
kind: Job
metadata:
  name: formlets-encode
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # Wrong usage, or finished with some failed shapes: another try would change nothing.
      - action: FailJob
        onExitCodes: {containerName: formlets, operator: In, values: [2, 3]}
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: formlets
          image: formlets
          args: [formlets, encode, /data/outlines, -o, /data/run.zarr, --cluster, "tls://formlets-scheduler:8786"]
          env:
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /tls/cert.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /tls/cert.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY, value: /tls/key.pem}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      volumes:
        - {name: tls, secret: {secretName: formlets-tls}}
        - {name: data, persistentVolumeClaim: {claimName: formlets-data}}
