# Alerts on the metrics of `penstock metrics`. Name this file under rule_files in prometheus.yml.
# Each pool's thresholds are its own: `penstock pool set` changes them.
groups:
  - name: penstock
    rules:
      - alert: PenstockTargetDown
        expr: penstock_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "penstockd does not answer on {{ $labels.instance }}"

      - alert: PenstockPoolDown
        expr: penstock_pool_problem_info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The state of pool {{ $labels.pool }} is {{ $labels.state }}: {{ $labels.reason }}"

      - alert: PenstockDiskDown
        expr: penstock_disk_problem_info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The state of disk {{ $labels.disk }} is {{ $labels.state }}: {{ $labels.reason }}"

      - alert: PenstockPoolSpaceLow
        expr: penstock_pool_used_bytes / penstock_pool_size_bytes and penstock_pool_level == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} is {{ $value | humanizePercentage }} full"

      - alert: PenstockPoolSpaceCritical
        expr: penstock_pool_used_bytes / penstock_pool_size_bytes and penstock_pool_level >= 2
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} is {{ $value | humanizePercentage }} full"

      # There is no delay, because these writes fail after a minute by default.
      - alert: PenstockWritesWaiting
        expr: penstock_pool_waiting_writes > 0
        labels: {severity: critical}
        annotations:
          summary: "Writes wait for room in pool {{ $labels.pool }}; free some now"

      - alert: PenstockWritesFailed
        expr: increase(penstock_pool_failed_writes_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Writes have failed because pool {{ $labels.pool }} had no room"

      - alert: PenstockDiskErrors
        expr: increase(penstock_disk_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to disk {{ $labels.disk }} have failed"

      - alert: PenstockDriveDown
        expr: penstock_drive_up == 0
        labels: {severity: critical}
        annotations:
          summary: "Drive {{ $labels.drive }} has failed or was removed"

      - alert: PenstockDriveFailing
        expr: penstock_drive_warning{warning!="temperature"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Drive {{ $labels.drive }} gives the critical warning {{ $labels.warning }}; replace it"

      - alert: PenstockDriveTemperature
        expr: penstock_drive_temperature_celsius and ignoring (warning) penstock_drive_warning{warning="temperature"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.drive }} is outside its range, at {{ $value }} °C"

      - alert: PenstockDriveWorn
        expr: penstock_drive_wear_ratio >= 0.9
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.drive }} has used {{ $value | humanizePercentage }} of its rated endurance"

      - alert: PenstockDriveMediaErrors
        expr: increase(penstock_drive_media_errors_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.drive }} has new media errors"

      - alert: PenstockNamespaceChanged
        expr: penstock_drive_namespace_change_info
        labels: {severity: warning}
        annotations:
          summary: "Namespace {{ $labels.nsid }} of drive {{ $labels.drive }} was {{ $labels.change }}"

      - alert: PenstockPromiseBroken
        expr: max without (state) (penstock_disk_promise_state{state!~"idle|kept"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Disk {{ $labels.disk }} misses its latency promise; `penstock doctor` says why"

      - alert: PenstockCleanupFailed
        expr: penstock_cleanup_problem_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A clean-up keeps failing: {{ $labels.reason }}"

      - alert: PenstockCallsPending
        expr: penstock_pending_calls > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Part of the saved configuration is not served; `penstock doctor` says why"
