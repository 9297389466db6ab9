# A scheduler and workers for the Dask operator. It needs the secret formlets-tls and the claim
# formlets-data (ReadWriteMany); docs/clusters.md has the commands. Put your image's name in place of formlets.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: formlets
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: formlets
          args:
            [dask, scheduler, --protocol, tls, --port, "8786", --preload, formlets.engine.tls,
             --no-dashboard, --dashboard-address, ":8787"]
          env: &tls
            # To lower `replicas`, the operator asks the scheduler's HTTP API which workers to retire. No other
            # page is served, and the NetworkPolicy below lets only the operator reach that port.
            - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: '["distributed.http.scheduler.api"]'}
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /tls/cert.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT, value: /tls/cert.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY, value: /tls/key.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /tls/cert.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY, value: /tls/key.pem}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts: &mounts
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
      securityContext: &user {runAsNonRoot: true, fsGroup: 1000}
      volumes: &volumes
        - {name: tls, secret: {secretName: formlets-tls}}
        - {name: data, persistentVolumeClaim: {claimName: formlets-data}}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: formlets
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
  worker:
    replicas: 8
    spec:
      containers:
        - name: worker
          image: formlets
          args:
            [dask, worker, "tls://formlets-scheduler:8786", --name, $(DASK_WORKER_NAME), --protocol, tls,
             --preload, formlets.engine.tls, --preload-nanny, formlets.engine.tls,
             --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          env: *tls
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          volumeMounts: *mounts
      securityContext: *user
      volumes: *volumes
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: formlets-scheduler
spec:
  podSelector:
    matchLabels:
      dask.org/cluster-name: formlets
      dask.org/component: scheduler
  policyTypes: [Ingress]
  ingress:
    # This port admits only those who have the certificate.
    - ports: [{port: 8786, protocol: TCP}]
    - ports: [{port: 8787, protocol: TCP}]
      from:
        # Put the operator's namespace in place of dask-operator.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
