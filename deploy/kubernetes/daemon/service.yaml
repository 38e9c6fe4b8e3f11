# The address that `muster credentials` is given. Agents look it up anew each time they connect.
apiVersion: v1
kind: Service
metadata:
  name: musterd
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: musterd
  ports:
    - { name: grpc, port: 7000 }
    - { name: https, port: 7443 }
