//go:build linux

package kube

import (
	"crypto/rand"
	"errors"
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/tsappliance/tsappliance/internal/testing/lab"
)

var policyBindings = schema.GroupVersionResource{Group: "admissionregistration.k8s.io", Version: "v1", Resource: "validatingadmissionpolicybindings"}

func TestAnAlertForAnAppThatNoPodRuns(t *testing.T) {
	s := newSpreadSite(t, sharedCluster)
	s.addApps(t, 1)
	a := s.startPods(t, 1)[0]
	s.join(t, a)
	prometheus := a.Prometheus(t, "../..")
	s.global().apply(t, fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: %s}, spec: {
  matchConstraints: {resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [secrets]}]},
  validations: [{expression: "!has(object.data) || !('placement' in object.data)"}]}}`, s.namespace),
		fmt.Sprintf(`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: %s}, spec: {policyName: %[1]s,
  validationActions: [Deny], matchResources: {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}}}}`, s.namespace))
	lab.WaitFor(t, "the table of pods to be closed to writes", func() error {
		if s.put(t.Context(), parse(t, "{apiVersion: v1, kind: Secret, metadata: {name: probe}, stringData: {placement: '"+rand.Text()+"'}}")[0]) == nil {
			return errors.New("it is open")
		}
		return nil
	})
	s.addApps(t, 1)
	alert := "TsapplianceAppHasNoHolder ingress/" + s.namespace + "/app1"
	prometheus.WaitAlert(t, alert, true)
	s.global().delete(t, policyBindings, s.namespace)
	prometheus.WaitAlert(t, alert, false)
	s.join(t, a)
}
