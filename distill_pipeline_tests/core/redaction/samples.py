"""Ways to write a secret, and text that only looks like one. The values are fictitious."""

from distill_pipeline_tests.support.planted import noise

RANDOM = [noise(32), noise(32, "0123456789abcdef"), f"{noise(20)}/{noise(10)}+{noise(8)}=="]
WITH_DELIMITERS = ["Xk9/3mZq7Lw2", "Xk9#3mZ/q7Lw2", "Xk9<3mZq7Lw2>", "p4?Lw:2mZq"]
MIXED = [*RANDOM, "hunter22", "Tr0ub4dor&3", "pa$$w0rd", "Xk(9vQ2m", "s3cr3t!", *WITH_DELIMITERS]
WORDS = [*MIXED, "swordfish", "qwhzkvmx"]
PHRASES = [*WORDS, "correct horse battery staple"]

# Each group has the values that must be found, and the templates to write them in.
TEMPLATES = {
    "phrase": (
        PHRASES,
        r"""
        os.environ["SERVICE_API_KEY"] = "§"
        api_key: str = "§"
        api_key: Optional[str] = '§'
        const clientSecret = `§`;
        $db['password'] = '§';
        'password' => '§',
        password := "§"
        var password string = "§"
        password <- "§"
        {"user": "ada", "password": "§"}
        {\"password\": \"§\"}
        connect(host="db", passwd="§", port=5432)
        os.getenv("DB_PASSWORD", "§")
        process.env.API_KEY || '§'
        define('DB_PASSWORD', '§');
        dataSource.setPassword("§");
        if password == "§":
        #define WIFI_PASSWORD "§"
        DB_PASS=§
        export SMTP_PASSWORD='§'
        [db]⏎user     = ada⏎password = §⏎port     = 5432
        db:⏎  password: §⏎  port: 5432
        Server=db;Uid=sa;Pwd=§;Encrypt=yes
        <password>§</password>
        <add key="ApiKey" value="§" />
        <property name="hibernate.connection.password">§</property>
        <key>Password</key>⏎<string>§</string>
        - name: DB_PASSWORD⏎  value: "§"
        **Password:** `§`
        The password is "§".
        My password is “§”
        mysql -u root -p'§' shop
        run(["tool", "--password", "§"])
        CREATE USER ada WITH PASSWORD '§';
        CREATE USER ada IDENTIFIED BY '§';
        requests.get(url, auth=("ada", "§"))
        smtp.login(user, "§")
        SET PASSWORD FOR ada = '§';
        DriverManager.getConnection(url, "ada", "§")
        config.password ||= '§'
        INSERT INTO users (id, name, password, made) VALUES (1, 'ada', '§', now());
        insert into users (name, password) values ('bob', NULL),⏎('ada', '§')
        """,
    ),
    "word": (
        WORDS,
        r"""
        AZURE_OPENAI_KEY=§
        PGPASSWORD=§ psql -h db
        docker run -e MYSQL_ROOT_PASSWORD=§ mysql
        spring.datasource.password=§
        password: ${DB_PASSWORD:-§}
        tool --password § --verbose
        tool --api-key=§
        curl -s -u ada:§ https://example.org
        mysqldump -uroot -p§ shop
        sshpass -p § ssh host
        docker login -u ada -p § registry
        ldapsearch -D cn=admin -w § -b dc=org
        7z a -p§ backup.7z
        unzip -P § backup.zip
        keytool -list -storepass § -v
        openssl pkcs12 -passin pass:§ -in a.p12
        net user ada § /add
        htpasswd -bc users ada §
        requirepass §
        http -a ada:§ example.org
        smbclient -U ada%§ //files/share
        gh secret set DEPLOY_KEY --body §
        sqlplus ada/§@orders
        redis-cli -h db -a § ping
        machine example.org login ada password §
        X-Api-Key: §
        Cookie: theme=dark; sessionid=§; lang=en
        https://example.org/login?user=ada&password=§&next=home
        API key: §
        Password: §
        user: ada, password: §, port: 22
        The password for the database is §.
        I changed my password to §
        密码：§
        | Password | § |
        | user | password |⏎| --- | --- |⏎| ada | § |
        user,password,role⏎ada,§,admin
        postgres://app:§@db:5432/shop
        DATABASE_URL="mysql://app:§@db.internal/shop?ssl=1&notify=ops@host"
        pip install git+https://ada:§@example.org/tool.git@v1
        machine example.org⏎  login ada⏎  password §⏎
        [smtp.example.org]:587 ada:§
        USER: ada⏎PASS: §
        """,
    ),
    "mixed": (
        MIXED,
        r"""
        token = "§"
        https://example.org/maps?key=§&q=1
        Log in with password § and tell me.
        ENV API_KEY §
        Log in with ada / §
        vault login §
        Here is my API key:⏎⏎§⏎
        API_KEY_PROD = "§"
        api_keys = ["§"]
        """,
    ),
    "mixed case": (RANDOM[:1], "Token generated successfully: §"),
    "random": (
        RANDOM,
        r"""
        key = b"§"
        Authorization: Bearer §
        Authorization: Token §
        headers = {"Authorization": "Basic §"}
        //registry.example.org/:_authToken=§
        use the token § for this
        """,
    ),
}

ORDINARY = r"""
    password = input()
    password = getpass.getpass("Password: ")
    name = input("Password: ") + input("Again: ")
    token = tokens[i]
    items.sort(key=len)
    max_tokens=4096, max_token=100000
    id INTEGER PRIMARY KEY AUTOINCREMENT, password VARCHAR(255) NOT NULL
    commit 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b
    123e4567-e89b-12d3-a456-426614174000, order #W7366745, 4111111111111112, 0.000123
    BRCA1, HLA-DRB1, SKAP2, AKIRIN2, IGH@ and NM_007294.4
    token = tokenizer.eos_token; password = os.environ['PW']; api_key = get_key_v2(name)
    next_page_token: 'abcDEF1234567890xyz', The password: forgotten
    git@github.com:org/repo.git, icon@2x.png, pkg@1.2.3, weights@inputs.sum(), user@example.com
    https://example.org:8080/a/b?x=1 and https://user:${PASSWORD}@db.example.org/
    task-specific-fine-tuning-of-small-models, sk-learn-tutorial-for-total-beginners
    def log_in(user: str, password: str, api_key: str | None = None):
    self.password = password
    connect(user=user, password=pw, api_key=args.api_key)
    entered = input()⏎password = entered
    OPENAI_API_KEY=your-api-key-here
    OPENAI_API_KEY=sk-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx
    api_key="<YOUR_KEY>", token="${GITHUB_TOKEN}", password="***", secret="{{ vault_secret }}"
    DB_PASSWORD=$DB_PASSWORD API_KEY=$(cat key.txt)
    api_key_env = "OPENAI_API_KEY"
    headers = {"Authorization": f"Bearer {token}"}
    "password": {"type": "string", "description": "The user's password"}
    password: The password to use for the connection.
    fields = ["password", "username"]
    The password is incorrect. Your password was changed. The password is stored in a vault.
    Pass --password to set it, or --token TEXT.
    The key is consistency, and the secret is patience and time.
    PWD=/srv/app
    password_file = "/run/secrets/db"
    eos_token = "</s>"; CACHE_KEY = "users_v2"; KeyError: key 'row12' is missing
    tests pass: 120, first_pass = "lexer"
    LED_PIN = 13
    The token was changed in commit 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b
    INSERT INTO users (name, password) VALUES (?, ?); INSERT INTO towns (name, code) VALUES ('Ulm', 'Xk9vQ2m77')
    The login page/form and the sign in button/link work, as does login with OAuth2/OpenID
    requirepass is unset; net user ada /delete; gzip -9 a.txt; mkdir -p library -print
    Basic authentication uses bearer tokens.
    https://example.org/home/news and /home/user/project and work-from-home-tips
    docker run -p 8080:80 -u 1000:1000 image; mkdir -p build
    if line.startswith("-----BEGIN RSA PRIVATE KEY-----"):
    {"key": "reports/2024/9f86d081884c7d65.csv"}
    import Banner from "./home/Banner"; import Hero from "@/home/Hero"; import x from "../home/utils"
    <Link to="/home/settings">, app.get("/home/feed", show), GET /home/order-history, /Users/Create
    return x@self.weights + q@k.mT + h@layer.kernel + x@self.fc.weight + x@self.pe + a@b.dot(c) + X@model.coef
    ssh deploy@prod.acme.io 'systemctl restart app'; ssh -i key.pem -p 2222 ada@bastion.acme.io
    scp -r dist/ deploy@prod.acme.io:app; rsync -avz . deploy@prod.acme.io:/srv; git clone ssh://ada@git.acme.io/x
    jane.doe@example.com, Co-Authored-By: Bot <noreply@acme.io>, aes256-gcm@openssh.com
    --- PASS: TestLogin/valid_user (0.00s)⏎PASS: test_login2⏎PASS src/auth2.test.js
    tests/test_auth.py::test_password PASSED⏎test auth::password ... ok⏎ok 3 - rejects a short password # 12ms
    The password is case-sensitive. The password is alphanumeric. Your API key is confidential, and the token is stale.
    The password is user-defined. The passphrase is unique, the secret is private, and my password is complex.
    The password is base64-encoded, the secret is AES-256, and the passphrase is bcrypt-hashed.
    Password: minimum 8 characters⏎- password: hashed using bcrypt⏎{"password": "Mot de passe"}
    out = x@w.to(device); fetch(`${base}/home/stats`); import Tab from '../../../home/Tab'; Token: COVID19
    authData := []byte{90, 105}; hashPw := pwHash([]byte(password)); Token: "#f8f8f2", type OAuth2 = XOAuth2Options;
    flags = clientLongPassword |⏎  clientLocalFiles2 |⏎AUTH="-u$DB_OPT_USER"⏎密码是区分大小写的。
    sign(privateKey: JwkCertificate, data: string); auth: OAuth2Client; token = 1*tchar; "Secret: "+fmt.Sprint("x")
    Pass `password` or `salt` to the commits identified by "squash". ["--disabled-password", "--group"]
    AES128-SHA:PSK-AES128-CBC-SHA:DHE-RSA-AES256-SHA256 KEY_ALGO=secp384r1 /home/.ecryptfs/x
    Use the --password parameter, or run it with the --api-key switch.
    [{"token": "COVID19", "tag": "B-DIS"}, {"token": "iPhone12", "tag": "B-PROD"}, {"token": "SARS-CoV-2"}]
    token,tag⏎COVID19,B-DIS⏎H5N1,B-DIS
    KEY_WRITE = 0x20006⏎CRYPT_ACQUIRE_KEY_FLAG = 0x00010000⏎const KEY = 0b00001000;
    PrivateKey: testP256PrivateKey,⏎password: password2,⏎func login(password *uint16)
    type ArrowToken = ArrowToken$1; typeof options.apiKey === 'function'; secret: Option<Vec<u8>>,
    GET /secret HTTP/1.1⏎gpg --list-secret-keys 2>/dev/null⏎kubectl get secret "registry"
    http://localhost:4873/@scope/pkg http://localhost:${PORT}/users/@me https://example.org:8443?at=a@b
    src/db.py:5432:host:name:value⏎12:30:45:ab:cd:ef⏎arn:aws:s3:*:*:accesspoint
"""


def split_samples(block):
    return [line.strip().replace("⏎", "\n") for line in block.strip().splitlines()]


CASES = [
    (template, value) for values, block in TEMPLATES.values() for template in split_samples(block) for value in values
]
