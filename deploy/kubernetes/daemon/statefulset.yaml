apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: musterd
spec:
  serviceName: musterd
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: musterd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: musterd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: musterd
          image: muster
          # Without --stay it would exit with the job, be restarted, and begin another.
          # The job's own flags are the args, which each recipe's kustomization.yaml sets.
          command: [musterd, --stay, "--http=0.0.0.0:7443"]
          # As variables, these also serve `kubectl exec musterd-0 -- muster ...`.
          env:
            - { name: MUSTER_CREDENTIALS, value: /etc/muster }
            - { name: MUSTER_JOB, value: /var/lib/muster/job }
          ports:
            - { name: grpc, containerPort: 7000 }
            - { name: https, containerPort: 7443 }
          # The kubelet's gRPC probe has neither TLS nor a token. The page itself needs no token,
          # and unlike a TCP probe it goes unanswered if the daemon is frozen.
          startupProbe:
            httpGet: { scheme: HTTPS, port: https, path: / }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            tcpSocket: { port: grpc }
            periodSeconds: 5
          livenessProbe:
            httpGet: { scheme: HTTPS, port: https, path: / }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: credentials, mountPath: /etc/muster, readOnly: true }
            - { name: state, mountPath: /var/lib/muster }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # A Secret's files are root's, and are read through fsGroup.
        - name: credentials
          secret: { secretName: muster-daemon, defaultMode: 0440 }
        - name: tmp
          emptyDir: {}
  # The record outlives any pod, and goes with the StatefulSet, so that the next job finds none.
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: Delete
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 4Gi }
