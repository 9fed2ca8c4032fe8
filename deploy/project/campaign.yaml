name: nightly
schedule: "0 2 * * *"
suites: [suite.yaml]
retention: {nights: 90}
