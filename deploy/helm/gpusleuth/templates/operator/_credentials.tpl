{{/*
The credentials that the operator is to create and keep, as YAML, named as its variables are.
The chart renders none itself, so that every rendering of it is the same.
*/}}
{{- define "gpusleuth.issued" -}}
{{- $name := include "gpusleuth.name" . -}}
{{- $issued := dict -}}
{{- if not (or (trim .Values.controller.redis) .Values.controller.redisPassword.secretName) -}}
{{- $_ := set $issued "REDIS_SECRET" (include "gpusleuth.redisSecret" .) -}}
{{- end -}}
{{- if not .Values.controller.tlsSecretName -}}
{{- $_ := set $issued "CA_SECRET" (print $name "-ca") -}}
{{- $_ := set $issued "CA_CONFIGMAP" (print $name "-ca") -}}
{{- $_ := set $issued "CONTROLLER_SECRET" (include "gpusleuth.controllerSecret" .) -}}
{{- $_ := set $issued "CONTROLLER_DNS" (include "gpusleuth.host" (list . "controller")) -}}
{{- end -}}
{{- if and .Values.webhook.enabled (not .Values.webhook.tlsSecretName) -}}
{{- $_ := set $issued "CA_SECRET" (print $name "-ca") -}}
{{- $_ := set $issued "WEBHOOK_SECRET" (include "gpusleuth.webhookSecret" .) -}}
{{- $_ := set $issued "WEBHOOK_DNS" (include "gpusleuth.host" (list . "operator")) -}}
{{- end -}}
{{- toYaml $issued -}}
{{- end -}}
