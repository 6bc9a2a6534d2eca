import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Java's Kafka client, driven by java.rs. It reads one command a line, and answers with any number of lines and then
 * "ok". An exception ends the process, and so does the end of its input.
 *
 * <p>A record is the words TIMESTAMP KEY VALUE [HEADER_NAME HEADER_VALUE]..., with bytes in hex and "null" for null.
 */
public final class Peer {
    private final String bootstrap;
    private final List<Future<RecordMetadata>> deliveries = new ArrayList<>();
    private KafkaProducer<byte[], byte[]> producer;

    private Peer(String bootstrap) {
        this.bootstrap = bootstrap;
    }

    public static void main(String[] arguments) throws IOException, InterruptedException, ExecutionException {
        var peer = new Peer(arguments[0]);
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            // Empty bytes are an empty word, also at the end of a line.
            var words = List.of(line.split(" ", -1));
            peer.run(words.get(0), words.subList(1, words.size()));
            System.out.println("ok");
        }
    }

    private void run(String command, List<String> words) throws InterruptedException, ExecutionException {
        switch (command) {
            case "producer" -> replaceProducer(words);
            case "send" -> deliveries.add(producer.send(parse(words.get(0), words.subList(1, words.size()))));
            case "flush" -> flush();
            case "begin" -> producer.beginTransaction();
            case "commit" -> producer.commitTransaction();
            case "abort" -> producer.abortTransaction();
            case "read" -> read(words.get(0), Integer.parseInt(words.get(1)), words.subList(2, words.size()));
            default -> throw new IllegalArgumentException("unknown command " + command);
        }
    }

    /** producer [SETTING=VALUE]... */
    private void replaceProducer(List<String> words) {
        if (producer != null) {
            producer.close();
        }
        var settings = settings(words);
        producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
        if (settings.containsKey("transactional.id")) {
            producer.initTransactions();
        }
    }

    /** Prints the partition of each record that was sent since the last flush. */
    private void flush() throws InterruptedException, ExecutionException {
        producer.flush();
        for (var delivery : deliveries) {
            System.out.println(delivery.get().partition());
        }
        deliveries.clear();
    }

    /** read TOPIC END_OFFSET [SETTING=VALUE]...: prints the records of partition 0 before that offset. */
    private void read(String topic, int end, List<String> words) {
        var partition = new TopicPartition(topic, 0);
        var bytes = new ByteArrayDeserializer();
        try (var consumer = new KafkaConsumer<>(settings(words), bytes, bytes)) {
            consumer.assign(List.of(partition));
            consumer.seek(partition, 0);
            while (consumer.position(partition) < end) {
                consumer.poll(Duration.ofMillis(50)).forEach(record -> System.out.println(format(record)));
            }
        }
    }

    private Map<String, Object> settings(List<String> words) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", bootstrap));
        for (var word : words) {
            var pair = word.split("=", 2);
            settings.put(pair[0], pair[1]);
        }
        return settings;
    }

    private static ProducerRecord<byte[], byte[]> parse(String topic, List<String> words) {
        var timestamp = Long.valueOf(words.get(0));
        var record = new ProducerRecord<>(topic, null, timestamp, bytes(words.get(1)), bytes(words.get(2)));
        for (int at = 3; at < words.size(); at += 2) {
            record.headers().add(new String(bytes(words.get(at)), StandardCharsets.UTF_8), bytes(words.get(at + 1)));
        }
        return record;
    }

    private static String format(ConsumerRecord<byte[], byte[]> record) {
        var words = new ArrayList<>(List.of(Long.toString(record.timestamp())));
        words.add(word(record.key()));
        words.add(word(record.value()));
        for (Header header : record.headers()) {
            words.add(word(header.key().getBytes(StandardCharsets.UTF_8)));
            words.add(word(header.value()));
        }
        return String.join(" ", words);
    }

    private static byte[] bytes(String word) {
        return word.equals("null") ? null : HexFormat.of().parseHex(word);
    }

    private static String word(byte[] bytes) {
        return bytes == null ? "null" : HexFormat.of().formatHex(bytes);
    }
}
