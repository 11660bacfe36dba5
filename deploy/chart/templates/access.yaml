{{ include "tsappliance.access" (dict "root" . "name" (include "tsappliance.fullname" .)) }}
