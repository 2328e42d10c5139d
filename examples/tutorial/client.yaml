# A pod that downloads from the Service `web` as fast as it can, for as long as it runs.
apiVersion: v1
kind: Pod
metadata:
  name: client
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: download
      image: busybox:stable
      command:
        - sh
        - -c
        - while true; do wget -q -O /dev/null "http://$WEB_SERVICE_HOST/big"; sleep 1; done
