package manifest

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

const (
	annotationPerSecond     = nginx + "limit-rps"
	annotationPerMinute     = nginx + "limit-rpm"
	annotationInFlight      = nginx + "limit-connections"
	annotationBurst         = nginx + "limit-burst-multiplier"
	annotationRateAllowlist = nginx + "limit-allowlist"
	annotationRateWhitelist = nginx + "limit-whitelist"
	annotationRateBy        = "tsappliance.io/limit-by"
)

func (a annotations) readRateLimit(policy *exposure.Policy) bool {
	const usualBurst, mostBurst, mostRequests = 5, 10_000, 100_000_000
	limit := &exposure.RateLimit{Object: a.object.String(), By: exposure.RateKey(cmp.Or(strings.ToLower(a.text(annotationRateBy)), string(exposure.ByAddress)))}
	for _, part := range []struct {
		key  string
		to   *int
		most int
	}{
		{annotationPerSecond, &limit.PerSecond, mostRequests}, {annotationPerMinute, &limit.PerMinute, mostRequests},
		{annotationInFlight, &limit.InFlight, mostRequests}, {annotationBurst, &limit.Burst, mostBurst},
	} {
		number, err := strconv.Atoi(cmp.Or(a.text(part.key), "0"))
		if err != nil || number < 0 || number > part.most {
			return a.refuse(part.key, exposure.Mistakef("%.40q is not a whole number up to %d", a.text(part.key), part.most).Cure("write one such as 10"))
		}
		*part.to = number
	}
	limit.Burst = cmp.Or(limit.Burst, usualBurst)
	if limit.By != exposure.ByAddress && limit.By != exposure.ByNode && limit.By != exposure.ByUser {
		return a.refuse(annotationRateBy, exposure.Mistakef("%.40q is not understood", limit.By).Cure("use user, node or address"))
	}
	for _, key := range []string{annotationRateAllowlist, annotationRateWhitelist} {
		ranges, err := exposure.ParseRanges(a.text(key))
		if err != nil {
			return a.refuse(key, err)
		}
		limit.Exempt = append(limit.Exempt, ranges...)
	}
	if limit.PerSecond+limit.PerMinute+limit.InFlight > 0 {
		policy.Rate = limit
	} else if a.text(annotationRateBy) != "" {
		a.warn(a.origin(annotationRateBy), exposure.AnnotationIgnored, "there is no limit to count", "add "+annotationPerSecond+" to the same object")
	}
	return true
}
